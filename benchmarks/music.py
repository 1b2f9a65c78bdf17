"""Measure how often examples/music.py names a noisy clip and its offset, and how often it names a song that it lacks.

    apt-get download singularity-music hyperrogue-music
    for package in *-music_*.deb; do dpkg -x "$package" debian; done
    python benchmarks/music.py debian/usr/share/games/singularity/music debian/usr/share/hyperrogue/music

In order of file name, the tracks alternate between a development set and a test set. `MIN_SCORE` was chosen with
--development, which reads only the first set. Otherwise the clips come from the test set, and are looked up among all
the tracks. Each clip starts at a random sample, and is looked up again without its own track. The features were chosen
on both sets.
"""

import argparse
import io
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import music

CLIP_SECONDS, SNR_DECIBELS, MAX_OFFSET_ERROR_SECONDS = 5, 5, 0.1


def add_noise(samples, sample_rate, rng, exponent=0):
    """Add noise whose power falls as frequency ** -`exponent` above 20 Hz: 0 gives white noise, and 1 pink."""
    frequencies = np.fft.rfftfreq(len(samples), 1 / sample_rate)
    spectrum = np.fft.rfft(rng.normal(size=len(samples))) * np.maximum(frequencies, 20) ** (-exponent / 2)
    noise = np.fft.irfft(spectrum, len(samples))
    return samples + noise * samples.std() / noise.std() * 10 ** (-SNR_DECIBELS / 20)


def iter_noisy_clips(samples, sample_rate, rng):
    """Yield the name, the samples and the sample rate of each noisy version of a clip."""
    yield "white noise", add_noise(samples, sample_rate, rng), sample_rate
    yield "pink noise", add_noise(samples, sample_rate, rng, exponent=1), sample_rate
    noisy = add_noise(signal.resample_poly(samples, 8000, sample_rate), 8000, rng)
    soundfile.write(buffer := io.BytesIO(), noisy / np.abs(noisy).max() / 2, 8000, format="MP3")
    yield "white noise at 8 kHz, as MP3", *soundfile.read(io.BytesIO(buffer.getvalue()))


def match_clips(track, tracks, clip_count, rng):
    """Yield each clip's condition, whether its song and offset are right, and its score with and without `track`."""
    matcher = music.ClipMatcher(tracks)
    matcher_without_track = music.ClipMatcher([other for other in tracks if other is not track])
    samples, sample_rate = soundfile.read(track.path, dtype="float32", always_2d=True)
    for start in rng.integers(len(samples) - CLIP_SECONDS * sample_rate, size=clip_count):
        clip = samples[start : start + CLIP_SECONDS * sample_rate].mean(axis=1)
        for condition, *audio in iter_noisy_clips(clip, sample_rate, rng):
            fingerprint = music.compute_fingerprint(music.compute_band_powers(*audio))
            match = matcher.find_best_match(fingerprint)
            is_song = match.path == track.path
            is_offset = is_song and abs(match.offset_seconds - start / sample_rate) <= MAX_OFFSET_ERROR_SECONDS
            yield condition, is_song, is_offset, match.score, matcher_without_track.find_best_match(fingerprint).score


def print_similarity_check(tracks):
    """Print how often a track's most similar track is in the same directory, beside the rate for a random track."""
    directories = np.array([str(track.path.parent) for track in tracks])
    _, rows = music.NeighborIndex([track.timbre for track in tracks]).query(None, k=1)
    chance = ((directories[:, None] == directories).sum(axis=1) - 1).mean() / (len(tracks) - 1)
    rate = np.mean(directories[rows[:, 0]] == directories)
    print(f"The most similar track is in the same directory for {rate:.0%} of tracks; by chance, {chance:.0%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--clips", type=int, default=30, help="the number of clips of each track")
    parser.add_argument("--cache", help="as for examples/music.py")
    arguments = parser.parse_args()
    paths = [path for directory in arguments.directories for path in music.find_audio_files(directory)]
    paths.sort(key=lambda path: path.name)
    tracks = music.read_tracks(paths[::2] if arguments.development else paths, arguments.cache)
    sources, rng, results = (
        tracks if arguments.development else tracks[1::2],
        np.random.default_rng(0),
        defaultdict(list),
    )
    for track in sources:
        for condition, *result in match_clips(track, tracks, arguments.clips, rng):
            results[condition].append(result)
    print(f"{len(sources) * arguments.clips} clips of {len(sources)} tracks, looked up among {len(tracks)}\n")
    print("| clip | right song | and right offset | wrong song | no match if absent | 1st percentile of scores", end="")
    print(" | 99th if absent |\n" + "| --- " * 7 + "|")
    for condition, rows in results.items():
        is_song, is_offset, scores, absent_scores = map(np.array, zip(*rows, strict=True))
        is_named = scores >= music.MIN_SCORE
        outcomes = is_named & is_song, is_named & is_offset, is_named & ~is_song, absent_scores < music.MIN_SCORE
        rates = " | ".join(f"{outcome.mean():.1%}" for outcome in outcomes)
        print(f"| {condition} | {rates} | {np.quantile(scores, 0.01):.2f} | {np.quantile(absent_scores, 0.99):.2f} |")
    print()
    print_similarity_check(tracks)


if __name__ == "__main__":
    main()
