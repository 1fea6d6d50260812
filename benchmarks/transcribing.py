"""Transcribing, beside transformers. The figures include reading the files, and not loading the model."""

import contextlib
import functools
import io
import json
import string
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soundfile
import torch

from benchmarks.recognisers import valid_transcripts
from w2v_xla import PretrainedModel, load_model
from w2v_xla.cli.transcribe import print_transcripts
from w2v_xla.data.synthetic import synthetic_speech
from w2v_xla.inference.batching import Batching

RELEASED = "facebook/wav2vec2-base-960h"
RATE = 16_000

Transcriber = Callable[[Path], list[str]]  # from a folder to the text of each of its clips


class Workload(NamedTuple):
    """The slower tools get fewer repeats of the same clips, so that each takes a few seconds on a GPU."""

    model: dict[str, Any]  # what differs from Base, in transformers' config
    distinct_clips: int = 64
    longest_seconds: float = 30
    repeats: int = 32
    fp32_repeats: int = 6
    slow_repeats: int = 2
    batch_sizes: Sequence[int] = (8, 32, 64)  # of transformers' pipeline


def on_real_speech(speech: Path, model: str = RELEASED) -> dict[str, dict]:
    """Times valid/ on the CPU. The tools take turns, a speaker at a time, so that noise falls on all."""
    tools = {
        "w2v_xla": functools.partial(_ours, load_model(model, precision="auto")),
        "w2v_xla in fp32": functools.partial(_ours, load_model(model)),
        "transformers": _a_clip_at_a_time(model),
    }
    speakers = sorted(path for path in (speech / "valid").iterdir() if path.is_dir())
    seconds = dict.fromkeys(tools, 0.0)
    texts: dict[str, list[str]] = {name: [] for name in tools}
    for tool in tools.values():
        tool(_clips(speakers[0])[0])  # To warm up.
    for speaker in speakers:
        for name, tool in tools.items():
            start = time.perf_counter()
            texts[name] += tool(speaker)
            seconds[name] += time.perf_counter() - start
    clips = [clip for speaker in speakers for clip in _clips(speaker)]
    spoken = valid_transcripts(speech)
    references = [spoken[str(clip.relative_to(speech / "valid"))] for clip in clips]
    return {
        name: {
            "audio_seconds_per_second": sum(soundfile.info(clip).duration for clip in clips) / seconds[name],
            "wer": jiwer.wer(references, texts[name]),
            "same_words": sum(a == b for a, b in zip(texts[name], texts["transformers"], strict=True)) / len(clips),
        }
        for name in tools
    }


def on_mixed_lengths(folder: Path, device: str, work: Workload) -> dict[str, dict]:
    """Times a model with random weights on synthetic clips, beside transformers' pipeline in bf16."""
    import transformers

    saved, distinct = str(_save_random_model(folder / "model", work.model)), _write_clips(folder / "distinct", work)
    many, some, few = (
        _repeat(distinct, folder / name, repeats)
        for name, repeats in {"many": work.repeats, "some": work.fp32_repeats, "few": work.slow_repeats}.items()
    )
    clip_seconds = float(np.mean([soundfile.info(clip).duration for clip in distinct]))
    timed = functools.partial(_second_pass, clip_seconds=clip_seconds)
    model = load_model(saved, device=device, precision="auto")
    results = {"w2v_xla": timed(functools.partial(_ours, model), many)}
    model._batching = Batching(threads=model._batching.threads, pin_memory=model._batching.pin_memory)
    results["w2v_xla without batches"] = timed(functools.partial(_ours, model), few)
    results["w2v_xla in fp32"] = timed(functools.partial(_ours, load_model(saved, device=device)), some)
    pipeline = transformers.pipeline("automatic-speech-recognition", saved, device=device, dtype=torch.bfloat16)
    tried = [
        timed(functools.partial(_batched, pipeline, size), few) | {"batch_size": size} for size in work.batch_sizes
    ]
    return results | {"transformers": max(tried, key=lambda result: result["audio_seconds_per_second"])}


def _second_pass(tool: Transcriber, folder: Path, clip_seconds: float) -> dict[str, float]:
    """The first pass over the folder warms up: in it, cuDNN makes a plan for each shape."""
    rates, clips = [], len(_clips(folder))
    for _ in range(2):
        start = time.perf_counter()
        texts = tool(folder)
        rates.append(clips * clip_seconds / (time.perf_counter() - start))
        if len(texts) != clips:
            raise RuntimeError(f"{len(texts)} transcripts came of {clips} clips.")
    return {"audio_seconds_per_second": rates[1], "cold_audio_seconds_per_second": rates[0]}


def _ours(model: PretrainedModel, source: Path) -> list[str]:
    """Runs what w2v-transcribe does once it has its model."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if print_transcripts(model, [str(source)]):
            raise RuntimeError(f"Not all of {source} could be read.")
    return [line.rpartition("\t")[2] for line in sorted(printed.getvalue().splitlines())]


def _a_clip_at_a_time(name: str) -> Transcriber:
    """Returns transformers as its model card shows it."""
    import transformers

    processor = transformers.Wav2Vec2Processor.from_pretrained(name)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name)

    @torch.inference_mode()
    def transcribe(clip: Path) -> str:
        waveform, rate = soundfile.read(clip, dtype="float32")
        logits = model(**processor(waveform, sampling_rate=rate, return_tensors="pt")).logits
        return " ".join(processor.batch_decode(logits.argmax(2))[0].split())

    return lambda source: list(map(transcribe, _clips(source)))


def _batched(pipeline: Any, batch_size: int, folder: Path) -> list[str]:
    """Threads decode the files ahead of it, as this pipeline allows its DataLoader only one worker."""
    with ThreadPoolExecutor(8) as threads:
        waveforms = threads.map(lambda clip: soundfile.read(clip, dtype="float32")[0], _clips(folder))
        return [result["text"] for result in pipeline(waveforms, batch_size=batch_size, num_workers=0)]


def _clips(source: Path) -> list[Path]:
    return [source] if source.is_file() else sorted(source.rglob("*.flac"), key=str)


def _save_random_model(folder: Path, sizes: dict[str, Any]) -> Path:
    import transformers

    folder.mkdir(parents=True)
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({symbol: index for index, symbol in enumerate(symbols)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=len(symbols), **sizes)).save_pretrained(folder)
    return folder


def _write_clips(folder: Path, work: Workload) -> list[Path]:
    """Writes clips whose lengths are spread evenly from 2 s up, each from another place in one sound."""
    folder.mkdir()
    rng, longest = np.random.default_rng(0), int(work.longest_seconds * RATE)
    sound = synthetic_speech(rng, 2 * longest)
    clips = [folder / f"{index}.flac" for index in range(work.distinct_clips)]
    for clip, samples in zip(clips, np.linspace(2 * RATE, longest, len(clips), dtype=int)):
        soundfile.write(clip, sound[rng.integers(longest) :][:samples], RATE)
    return clips


def _repeat(clips: list[Path], folder: Path, repeats: int) -> Path:
    """Fills a folder with links to the clips, in a random order."""
    folder.mkdir()
    for place, index in enumerate(np.random.default_rng(0).permutation(repeats * len(clips))):
        (folder / f"{place:05}.flac").hardlink_to(clips[index % len(clips)])
    return folder
