"""examples/music.py, on synthesized songs whose identities, timbres and offsets are known."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from data import EXAMPLES

main = runpy.run_path(str(EXAMPLES / "music.py"))["main"]
SONG_SECONDS = 20
# By seed: the file name, the sample rate and the channel count. Even seeds have a dull timbre, and odd ones a bright.
SONG_FILES = [("a.wav", 8000, 1), ("b.FLAC", 22050, 2), ("album/c.ogg", 16000, 2), ("album/disc/d.Mp3", 44100, 1)]


def synthesize_song(seed, sample_rate, start=0.0, seconds=SONG_SECONDS):
    """Return part of a two-voice song of random notes. All songs share one scale and tempo, as a hard case."""
    times = start + np.arange(round(seconds * sample_rate)) / sample_rate
    rng, samples = np.random.default_rng(seed), np.zeros(len(times))
    for base_frequency, note_seconds in ((110, 0.5), (330, 0.25)):
        frequencies = base_frequency * 2 ** (rng.choice([0, 2, 4, 5, 7, 9, 11, 12], 200) / 12)
        note_indices, ages = np.divmod(times, note_seconds)
        phases = 2 * np.pi * frequencies[note_indices.astype(int)] * ages
        envelope = np.sin(np.pi * np.sqrt(ages / note_seconds))
        samples += envelope * sum(np.sin(order * phases) / order for order in range(1, 6 if seed % 2 else 2))
    return samples / 8


def write_clip(path, seed, start, sample_rate=11025, gain=1.0):
    """Write five seconds of a song with white noise at a signal-to-noise ratio of 5 dB, and return `path`."""
    samples = synthesize_song(seed, sample_rate, start, seconds=5)
    noise = np.random.default_rng(seed).normal(0, samples.std() / 10 ** (5 / 20), len(samples))
    soundfile.write(path, gain * (samples + noise), sample_rate)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("library")
    for seed, (name, sample_rate, channel_count) in enumerate(SONG_FILES):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        channels = np.outer(synthesize_song(seed, sample_rate), [1, 0.5][:channel_count])
        soundfile.write(directory / name, channels, sample_rate)
    return directory


@pytest.fixture
def run_example(capsys):
    """Return a function that runs the program, and returns its status and its lines of output and of errors."""

    def run_main(*arguments):
        status, captured = main(list(map(str, arguments))), capsys.readouterr()
        return status, captured.out.splitlines(), captured.err.splitlines()

    return run_main


def test_noisy_clips_get_their_song_and_offset(library, tmp_path, run_example):
    cases = list(enumerate([0, 15, *np.random.default_rng(0).uniform(0, 15, 18)]))
    clips = [write_clip(tmp_path / f"{index}.wav", index % 4, start, gain=0.8**index) for index, start in cases]
    status, lines, errors = run_example("identify", library, *clips)
    assert (status, errors) == (0, [])
    for (index, start), line in zip(cases, lines, strict=True):
        path, offset = re.search(r": (.*) at (\S+) s", line).groups()
        assert (path, float(offset)) == (str(library / SONG_FILES[index % 4][0]), pytest.approx(start, abs=0.1))


def test_clips_of_other_songs_get_no_match(library, tmp_path, run_example):
    clips = [write_clip(tmp_path / f"{seed}.wav", seed, start=seed / 3) for seed in range(4, 44)]
    _, lines, _ = run_example("identify", library, *clips)
    assert sum(line.endswith(": no match") for line in lines) >= 0.95 * len(clips)


def test_a_shared_silence_is_no_match(tmp_path, run_example):
    (tmp_path / "library").mkdir()
    for seed, name in enumerate(["library/song.wav", "clip.wav"]):
        soundfile.write(tmp_path / name, np.r_[synthesize_song(seed, 8000, seconds=1), np.zeros(80_000)], 8000)
    assert run_example("identify", tmp_path / "library", tmp_path / "clip.wav")[1][0].endswith("no match")


def test_a_clip_may_start_before_its_song(library, tmp_path, run_example):
    soundfile.write(tmp_path / "clip.wav", np.r_[np.zeros(8000), synthesize_song(0, 8000, seconds=5)], 8000)
    assert "a.wav at -1.0 s" in run_example("identify", library, tmp_path / "clip.wav")[1][0]


@pytest.mark.parametrize("seed", range(4))
def test_the_most_similar_track_has_the_same_timbre(seed, library, run_example):
    _, (_, *lines), _ = run_example("similar", library, library / SONG_FILES[seed][0])
    assert len(lines) == 3
    assert lines[0].endswith(SONG_FILES[(seed + 2) % 4][0])


def test_a_duplicate_is_at_distance_zero_and_does_not_prevent_a_match(library, tmp_path, run_example):
    directory = shutil.copytree(library, tmp_path / "library")
    shutil.copy(directory / "a.wav", directory / "copy of a.wav")
    assert run_example("similar", directory, directory / "a.wav")[1][1] == f"  0.0 dB  {directory / 'copy of a.wav'}"
    assert "a.wav at 3.0 s" in run_example("identify", directory, write_clip(tmp_path / "clip.wav", 0, 3))[1][0]


def test_unusable_files_are_named_and_skipped(library, tmp_path, run_example):
    (directory := tmp_path / "library").mkdir()
    shutil.copy(library / "a.wav", directory / "a\x1b[2J\n.wav")
    (directory / "cover.jpg").write_bytes(b"not audio")
    (directory / "damaged.mp3").write_bytes(b"not audio" * 100)
    (directory / "empty.ogg").touch()
    (directory / "link.wav").symlink_to("missing.wav")
    soundfile.write(directory / "nan.wav", np.full(80_000, np.nan), 8000, subtype="FLOAT")
    soundfile.write(directory / "short.wav", synthesize_song(0, 8000, seconds=0.1), 8000)
    soundfile.write(directory / "silent.flac", np.zeros(80_000), 8000)
    (directory / "truncated.flac").write_bytes((library / "b.FLAC").read_bytes()[:3000])
    status, (line,), errors = run_example("identify", directory, write_clip(tmp_path / "clip.wav", 0, 3))
    assert status == 0
    assert r"a\x1b[2J\n.wav at 3.0 s" in line
    skipped_names = [re.fullmatch(r"Skipped .*/(\w+)\.\w+: .+", error)[1] for error in errors]
    assert skipped_names == ["damaged", "empty", "link", "nan", "short", "silent", "truncated"]


def test_a_missing_clip_or_an_empty_directory_is_one_error(library, tmp_path, run_example):
    error = f"Skipped {tmp_path / 'clip.wav'}: No such file or directory"
    assert run_example("identify", library, tmp_path / "clip.wav") == (1, [], [error])
    for directory in (tmp_path, tmp_path / "missing"):
        error = f"{directory} is not a directory with usable WAV, FLAC, OGG or MP3 files."
        assert run_example("similar", directory, library / "a.wav") == (1, [], [error])


@pytest.mark.slow
def test_the_cache_is_used_until_the_file_changes(library, tmp_path):
    (directory := tmp_path / "library").mkdir()
    song, clip = directory / "song.wav", write_clip(tmp_path / "clip.wav", 0, 3)
    command = [sys.executable, EXAMPLES / "music.py", "identify", directory, clip, "--cache", tmp_path / "cache"]
    outputs = []
    for seed, modification_time in ((0, 1), (9, 1), (9, 2)):
        soundfile.write(song, synthesize_song(seed, 8000), 8000)
        os.utime(song, (modification_time, modification_time))
        outputs.append(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert ["at 3.0 s" in output for output in outputs] == [True, True, False]
