"""How well and how fast held-out audio is recognised. As a program, it runs w2v-manifest and prints its peak memory."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from benchmarks.data_scale import make_links, make_manifest_lines
from benchmarks.processes import ROOT, check_out, our_command, run_logged
from benchmarks.timing import proc_bytes
from w2v_xla.cli import manifest
from w2v_xla.data.held_out.fingerprints import FingerprintBlock, fingerprint_samples
from w2v_xla.data.held_out.hashes import INDEX_HOP, QUERY_HOP
from w2v_xla.data.held_out.index import FingerprintIndex
from w2v_xla.data.manifests.fairseq import read_manifest

_SAMPLE_RATE, _CLIP_COUNT, _START_ROWS, _START_REPEATS = 16_000, 400, 1_000_000, 5
_MIN_COPY_CORRELATION = 0.9
_RELEASE_WITHOUT_FINGERPRINTS = "2fddca8"
# The suffix, the sample rate, the gain and soundfile's options.
_ENCODINGS: dict[str, tuple[str, int, float, dict[str, Any]]] = {
    "MP3": (".mp3", 44_100, 0.5, {"compression_level": 0.7}),
    "Opus": (".ogg", 48_000, 0.5, {"subtype": "OPUS", "compression_level": 0.93}),
    "WAV": (".wav", 8_000, 0.1, {}),
}


class Utterance(NamedTuple):
    path: Path
    speaker: str
    text: str
    sample_count: int


def measure_held_out(directory: Path, iban: Path, manifests: Path) -> dict[str, Any]:
    """`iban` is the corpus's data directory. None of its audio was used to choose a threshold."""
    train, test = (_read_split(iban, split) for split in ("train", "test"))
    return {
        "recall": _measure_recall(directory / "recall", test, train),
        "false_exclusions": _count_false_exclusions(directory / "false_exclusions", [*train, *test]),
        "speed": _measure_speed(test, train),
        "memory": _measure_memory(directory / "memory", test, train),
        "start": _measure_start(directory / "start", manifests, test, train),
    }


def _read_split(iban: Path, split: str) -> list[Utterance]:
    rows = [line.split(maxsplit=1) for line in (iban / split / f"{split}_text").read_text().splitlines()]
    paths = [iban / "wav" / name.rpartition("_")[0] / f"{name}.wav" for name, _ in rows]
    return [
        Utterance(path, path.parent.name, " ".join(text.split()), soundfile.info(path).frames)
        for path, (_, text) in zip(paths, rows)
    ]


def _read_audio(utterance: Utterance) -> np.ndarray:
    return soundfile.read(utterance.path, dtype="float32")[0]


def _write_manifest(path: Path, utterances: Iterable[Utterance]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("/\n" + "".join(f"{each.path}\t{each.sample_count}\n" for each in utterances))
    return path


def _list_training_files(train: Path, test: Path, directory: Path) -> set[str]:
    """Return the names of the files that w2v-manifest leaves in the training split."""
    arguments = ("--train", train, "--test", test, "--valid-fraction", 0, "--out", directory)
    run_logged(our_command("manifest", *arguments), directory.with_name(f"{directory.name}-log"))
    lines = (directory / "train.tsv").read_text().splitlines()[1:] if (directory / "train.tsv").exists() else []
    return {Path(line.partition("\t")[0]).name for line in lines}


def _measure_recall(directory: Path, test: list[Utterance], others: list[Utterance]) -> dict[str, Any]:
    """Each test clip is put between other speech, in a recording of its own. A crop is the worst case of 2 s."""
    rng, results = np.random.default_rng(0), {}
    clips = [_read_audio(each) for each in test if each.sample_count >= 2 * _SAMPLE_RATE][:_CLIP_COUNT]
    starts = [rng.integers(len(clip) - 2 * _SAMPLE_RATE + 1) for clip in clips]
    crops = [clip[start : start + 2 * _SAMPLE_RATE] for clip, start in zip(clips, starts)]
    for kind, waveforms in {"whole": clips, "cropped": crops}.items():
        for name in ("test", *_ENCODINGS):
            (directory / kind / name).mkdir(parents=True)
        for number, waveform in enumerate(waveforms):
            soundfile.write(directory / kind / f"test/{number}.wav", waveform, _SAMPLE_RATE)
            before, after = (
                _read_audio(others[rng.integers(len(others))])[: rng.integers(8_000, 32_000)] for _ in "ab"
            )
            for name, (suffix, sample_rate, gain, options) in _ENCODINGS.items():
                recording = gain * soxr.resample(np.concatenate([before, waveform, after]), _SAMPLE_RATE, sample_rate)
                soundfile.write(directory / kind / name / f"{number}{suffix}", recording, sample_rate, **options)
        for name in _ENCODINGS:
            files = list((source := directory / kind / name).iterdir())
            kept = _list_training_files(source, directory / kind / "test", directory / kind / f"{name}-out")
            bit_rate = 8 * sum(x.stat().st_size for x in files) / sum(soundfile.info(x).duration for x in files)
            results[f"{name}, {kind}"] = {"found": len(files) - len(kept), "clips": len(files), "bit_rate": bit_rate}
    return results


def _count_false_exclusions(directory: Path, utterances: list[Utterance]) -> dict[str, Any]:
    """Hold out every tenth clip of each speaker, and the first reading of each sentence that is read again."""
    readings: dict[str, list[Utterance]] = {}
    for each in utterances:
        readings.setdefault(each.text, []).append(each)
    test = {*utterances[::10], *(first for first, *others in readings.values() if others)}
    train = [each for each in utterances if each not in test]
    paths = (_write_manifest(directory / name, rows) for name, rows in (("a.tsv", train), ("b.tsv", sorted(test))))
    kept = _list_training_files(*paths, directory / "out")
    test_texts, test_readings = {each.text for each in test}, {(each.speaker, each.text) for each in test}
    return {
        "excluded": _correlate_matches([each for each in train if each.path.name not in kept], sorted(test)),
        "clips": len(train),
        "hours": _count_hours(train),
        "held_out_hours": _count_hours(test),
        "same_sentence": sum(each.text in test_texts for each in train),
        "same_sentence_and_speaker": sum((each.speaker, each.text) in test_readings for each in train),
    }


def _fingerprint_clips(waveforms: Iterable[np.ndarray], hop: int) -> FingerprintBlock:
    return FingerprintBlock.from_clips([fingerprint_samples([each], _SAMPLE_RATE, hop) for each in waveforms])


def _correlate_matches(excluded: list[Utterance], test: list[Utterance]) -> dict[str, float]:
    """Return how well each clip's waveform correlates with that of its match, which shows whether it is a copy."""
    index = FingerprintIndex(_fingerprint_clips(map(_read_audio, test), INDEX_HOP))
    correlations = {each.path.name: 0.0 for each in excluded}
    for match in index.find_matches(_fingerprint_clips(map(_read_audio, excluded), QUERY_HOP)):
        utterance, reference = excluded[match.query_clip], _read_audio(test[match.indexed_clip]).astype(float)
        waveform = _read_audio(utterance).astype(float)
        shared = waveform[int(match.start * _SAMPLE_RATE) : int(min(match.stop * _SAMPLE_RATE, len(waveform)))]
        size = len(reference) + len(shared)
        products = np.fft.irfft(np.fft.rfft(reference, size) * np.fft.rfft(shared, size).conj(), size)
        aligned = np.roll(np.pad(reference, (0, len(shared))), -products.argmax())[: len(shared)]
        correlation = float(np.corrcoef(shared, aligned)[0, 1])
        correlations[utterance.path.name] = max(correlations[utterance.path.name], correlation)
    return correlations


def _count_hours(utterances: Iterable[Utterance]) -> float:
    return sum(each.sample_count for each in utterances) / _SAMPLE_RATE / 3600


def _measure_speed(test: list[Utterance], train: list[Utterance]) -> dict[str, float]:
    """Return audio seconds per second of one core, for audio that is already decoded."""
    held_out, others = (list(map(_read_audio, utterances)) for utterances in (test, train[::4]))

    start = time.process_time()
    index = FingerprintIndex(_fingerprint_clips(held_out, INDEX_HOP))
    indexed = time.process_time()
    for first in range(0, len(others), 100):
        index.find_matches(_fingerprint_clips(others[first : first + 100], QUERY_HOP))
    searched = time.process_time()
    for waveform in others:
        index.find_matches(_fingerprint_clips([waveform], QUERY_HOP))
    return {
        "held_out": sum(map(len, held_out)) / _SAMPLE_RATE / (indexed - start),
        "training": sum(map(len, others)) / _SAMPLE_RATE / (searched - indexed),
        "crops": sum(map(len, others)) / _SAMPLE_RATE / (time.process_time() - searched),
    }


def _measure_memory(directory: Path, test: list[Utterance], train: list[Utterance]) -> list[dict[str, float]]:
    """Return the peak memory of w2v-manifest's main process, as each of the two splits grows."""
    results = []
    for number, (training, held_out) in enumerate([(test, test[:1]), (train * 8, test[:1]), (test, train)]):
        paths = (_write_manifest(directory / name, rows) for name, rows in (("a.tsv", training), ("b.tsv", held_out)))
        arguments = ["--train", next(paths), "--test", next(paths), "--valid-fraction", "0"]
        command = [sys.executable, "-m", __name__, *arguments, "--out", directory / str(number)]
        peak = int(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
        results.append({"hours": _count_hours(training), "held_out_hours": _count_hours(held_out), "bytes": peak})
    return results


def _measure_start(directory: Path, manifests: Path, test: list[Utterance], train: list[Utterance]) -> dict[str, Any]:
    """Time a whole run of one update on a million rows, in turns with the last release that compared paths alone."""
    corpus, results = read_manifest(str(manifests / "train.tsv")), {}
    directory.mkdir(parents=True)
    (directory / "rows.tsv").write_text(
        "".join(make_manifest_lines(make_links(directory, corpus.root), corpus, _START_ROWS))
    )
    trees = {"before": check_out(_RELEASE_WITHOUT_FINGERPRINTS, directory / "release"), "now": ROOT}
    for name, held_out in {"small": test[:50], "large": test, "largest": train}.items():
        settings = [f"data.train={directory}/rows.tsv", f"data.valid={_write_manifest(directory / 'v.tsv', held_out)}"]
        seconds: dict[str, list[float]] = {version: [] for version in trees}
        for repeat in range(_START_REPEATS):
            for version, tree in trees.items():
                run_dir = directory / f"{name}-{version}-{repeat}"
                seconds[version].append(_time_first_update(tree, *settings, f"run_dir={run_dir}"))
        results[name] = {"held_out_hours": _count_hours(held_out)} | {
            k: statistics.median(v) for k, v in seconds.items()
        }
    return results


def _time_first_update(tree: Path, *settings: str) -> float:
    command = our_command("train", "--config", "configs/tiny.yaml", "--device", "cpu", "train.log_every=1", *settings)
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            if not any(line.startswith("train ") for line in process.stdout or ()):
                sys.exit(f"error: {' '.join(command)} ended before its first update.")
            return time.perf_counter() - start
        finally:
            process.kill()


def get_held_out_rows(parts: dict[str, Any]) -> Iterator[Sequence[str]]:
    yield "", "Result"
    if not (results := parts.get("held_out")):
        return
    for name, (_, sample_rate, gain, _) in _ENCODINGS.items():
        whole, cropped = (results["recall"][f"{name}, {kind}"] for kind in ("whole", "cropped"))
        title = (
            f"Found as {name} at {sample_rate / 1000:g} kHz, {whole['bit_rate'] / 1000:.0f} kbit/s and a gain of {gain}"
        )
        yield title, f"{whole['found']} of {whole['clips']} clips; {cropped['found']} of their crops"
    other = results["false_exclusions"]
    copy_count = sum(correlation > _MIN_COPY_CORRELATION for correlation in other["excluded"].values())
    title = f"Excluded of {other['clips']:,} other clips ({other['hours']:.1f} hours)"
    yield title, f"{len(other['excluded']) - copy_count}, and {copy_count} true copies"
    for key, title in {
        "training": "Hashing and searching training audio",
        "crops": "The same for one crop at a time, as in a loader worker",
        "held_out": "Indexing held-out audio",
    }.items():
        yield title, f"{results['speed'][key]:,.0f} times real time"
    for each in results["memory"]:
        title = f"Peak memory of `w2v-manifest` on {each['hours']:.0f} h, with {each['held_out_hours']:.1f} h held out"
        yield title, f"{each['bytes'] / 2**20:.0f} MiB"
    for each in results["start"].values():
        title = f"To the first update on a million rows, with {60 * each['held_out_hours']:.0f} minutes held out"
        yield title, f"{each['now']:.1f} s; {each['before']:.1f} s without fingerprints"


if __name__ == "__main__":
    status = manifest.main(sys.argv[1:])
    print(json.dumps(proc_bytes("self/status", "VmHWM")))
    sys.exit(status)
