"""Find the tracks that sound like a given one, or name the song that a clip is from.

    python examples/music.py similar DIRECTORY TRACK...
    python examples/music.py identify DIRECTORY CLIP...

It needs `pip install soundfile`. docs/tutorials/music.md explains the two distances.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from joblib import Memory, Parallel, delayed
from scipy import fft, ndimage, signal

from nearkin import NeighborIndex

SUFFIXES = {".flac", ".mp3", ".ogg", ".wav"}
SAMPLE_RATE, FRAME_LENGTH, HOP_LENGTH = 8000, 2048, 512  # A frame lasts 256 ms, and one starts every 64 ms.
BAND_EDGES = np.round((np.geomspace(220, 3200, 49) - 200) * FRAME_LENGTH / SAMPLE_RATE).astype(int)  # 20 to 3,000 Hz
EXCERPT_FRAMES = np.arange(0, 32, 4)  # An excerpt is every fourth frame of two seconds.
EXCERPT_STEP = 16  # The index holds about one excerpt for each second of a track.
MIN_SECONDS = 4
MIN_SCORE = 0.35  # 99% of the clips of other songs score less, on the development tracks of benchmarks/music.py.


class Track(NamedTuple):
    path: Path
    timbre: np.ndarray  # shape (2 * band_count,)
    fingerprint: np.ndarray  # shape (frame_count, band_count)


class Match(NamedTuple):
    score: float
    path: Path
    offset_seconds: float


def compute_band_powers(samples, sample_rate):
    """Return the spectrogram of mono `samples`, with shape (frame_count, band_count), at a fixed volume."""
    if len(samples) < MIN_SECONDS * sample_rate:
        raise ValueError(f"it is shorter than {MIN_SECONDS} seconds")
    if not np.isfinite(samples).all():
        raise ValueError("it has samples that are not finite")
    if np.ptp(samples) == 0:
        raise ValueError("it is silent")
    samples = signal.resample_poly(samples / np.ptp(samples), SAMPLE_RATE, sample_rate)
    frames = np.lib.stride_tricks.sliding_window_view(samples, FRAME_LENGTH)[::HOP_LENGTH]
    powers = np.abs(fft.rfft(frames * signal.get_window("hann", FRAME_LENGTH).astype(np.float32))) ** 2
    return np.add.reduceat(powers[:, : BAND_EDGES[-1]], BAND_EDGES[:-1], axis=1) / np.diff(BAND_EDGES)


def compute_timbre(band_powers):
    """Return each band's mean level and its standard deviation over time, in decibels relative to the mean power."""
    levels = 10 * np.log10(band_powers / band_powers.mean() + 1e-6)
    return np.concatenate([levels.mean(axis=0), levels.std(axis=0)])


def compute_fingerprint(band_powers):
    """Return a unit vector for each frame: how its loudness differs from that of nearby frames and bands."""
    loudness = band_powers**0.3  # Unlike a logarithm, this gives little weight to quiet bands, which noise masks.
    loudness -= ndimage.uniform_filter1d(loudness, 31, axis=0)
    loudness -= ndimage.uniform_filter1d(loudness, 5, axis=1)
    norms = np.linalg.norm(loudness, axis=1, keepdims=True)
    return (loudness / np.maximum(norms, 0.01)).astype(np.float32)  # A silent frame stays near zero.


def extract_excerpts(fingerprint, step):
    """Return the start frame of an excerpt every `step` frames, and the excerpts, with one flattened in each row."""
    starts = np.arange(0, len(fingerprint) - EXCERPT_FRAMES[-1], step)
    return starts, fingerprint[starts[:, None] + EXCERPT_FRAMES].reshape(len(starts), -1)


def score_alignment(clip, track, offset):
    """Return the mean cosine between the frames of two fingerprints, if `clip` starts at frame `offset` of `track`."""
    start, stop = max(offset, 0), min(offset + len(clip), len(track))
    return float(np.vdot(clip[start - offset : stop - offset], track[start:stop])) / len(clip)


class ClipMatcher:
    """A cosine index of short excerpts of `tracks`."""

    def __init__(self, tracks):
        starts, excerpts = zip(*(extract_excerpts(track.fingerprint, EXCERPT_STEP) for track in tracks), strict=True)
        self.tracks, self.starts = tracks, np.concatenate(starts)
        self.track_indices = np.repeat(np.arange(len(tracks)), list(map(len, starts)))
        self.index = NeighborIndex(np.concatenate(excerpts), "cosine")

    def find_best_match(self, fingerprint):
        """Return the best `Match` of a clip's `fingerprint`, however low its score is."""
        clip_starts, excerpts = extract_excerpts(fingerprint, step=1)  # Some of these line up with stored excerpts.
        distances, rows = self.index.query(excerpts, k=min(10, len(self.starts)))
        # Each neighbour proposes a track and an offset. The nearest 200 are checked against the whole clip.
        proposals = np.stack([self.track_indices[rows], self.starts[rows] - clip_starts[:, None]], axis=-1)
        matches = []
        for track_index, offset in proposals.reshape(-1, 2)[np.argsort(distances, axis=None)[:200]].tolist():
            track = self.tracks[track_index]
            score = score_alignment(fingerprint, track.fingerprint, offset)
            matches.append(Match(score, track.path, offset * HOP_LENGTH / SAMPLE_RATE))
        return max(matches)


def print_clip_matches(tracks, clips):
    matcher = ClipMatcher(tracks)
    for clip in clips:
        score, path, offset_seconds = matcher.find_best_match(clip.fingerprint)
        result = f"{path} at {offset_seconds:z.1f} s (score {score:.2f})" if score >= MIN_SCORE else "no match"
        print_line(f"{clip.path}: {result}")


def print_similar_tracks(tracks, queries, count=5):
    index = NeighborIndex([track.timbre for track in tracks], "euclidean")
    for query in queries:
        (distances,), (rows,) = index.query([query.timbre], k=min(count + 1, len(tracks)))
        others = [pair for pair in zip(distances, rows, strict=True) if not tracks[pair[1]].path.samefile(query.path)]
        print_line(f"{query.path} sounds like:" if others else f"{query.path}: there is no other track")
        for distance, row in others[:count]:
            print_line(f"{distance / np.sqrt(len(query.timbre)):5.1f} dB  {tracks[row].path}")


def print_line(text, file=None):
    """Print `text` with its control characters escaped, since a file name may contain any."""
    print("".join(character if character.isprintable() else ascii(character)[1:-1] for character in text), file=file)


def read_band_powers(path, cache_key=None):
    """Decode the file at `path`, and return its spectrogram. `cache_key` must change whenever that would."""
    with open(path, "rb") as file:
        samples, sample_rate = soundfile.read(file, dtype="float32", always_2d=True)
    return compute_band_powers(samples.mean(axis=1), sample_rate).astype(np.float32)


def read_tracks(paths, cache_directory=None):
    """Return a `Track` for each of `paths`. A file that cannot be used is named on standard error and skipped."""
    read_cached = Memory(cache_directory, verbose=0).cache(read_band_powers)
    settings = SAMPLE_RATE, FRAME_LENGTH, HOP_LENGTH, BAND_EDGES

    def read_track(path):
        try:
            band_powers = read_cached(path.absolute(), (path.stat().st_mtime_ns, path.stat().st_size, settings))
        except (soundfile.LibsndfileError, OSError, ValueError, MemoryError) as error:
            return getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        return Track(path, compute_timbre(band_powers), compute_fingerprint(band_powers))

    results = Parallel(n_jobs=4, prefer="threads")(map(delayed(read_track), paths))
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, str):
            print_line(f"Skipped {path}: {result}", sys.stderr)
    return [result for result in results if isinstance(result, Track)]


def find_audio_files(directory):
    return sorted(path for path in directory.rglob("*") if path.suffix.lower() in SUFFIXES and not path.is_dir())


def main(argv=None):
    """Run the command, and return its exit status: 1 if a query or the whole directory cannot be used."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["similar", "identify"])
    parser.add_argument("directory", type=Path, help="searched, with its subdirectories, for WAV, FLAC, OGG and MP3")
    parser.add_argument("files", type=Path, nargs="+", help="the tracks or clips to look up")
    parser.add_argument("--cache", metavar="DIRECTORY", help="keep the tracks' spectra here, to decode each only once")
    arguments = parser.parse_args(argv)
    if not (queries := read_tracks(arguments.files)):
        return 1
    if not (tracks := read_tracks(find_audio_files(arguments.directory), arguments.cache)):
        print_line(f"{arguments.directory} is not a directory with usable WAV, FLAC, OGG or MP3 files.", sys.stderr)
        return 1
    (print_similar_tracks if arguments.command == "similar" else print_clip_matches)(tracks, queries)
    return int(len(queries) < len(arguments.files))


if __name__ == "__main__":
    sys.exit(main())
