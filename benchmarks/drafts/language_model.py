"""What a language model gains on speakers that did not tune it, and the speed of its search."""

import itertools
import subprocess
import time
from pathlib import Path

import jiwer
import numpy as np
import soundfile

import w2v_xla
from benchmarks.processes import our_command
from benchmarks.recognisers import valid_transcripts
from benchmarks.transcribing import RELEASED
from w2v_xla.data.manifests.json_rows import write_json_rows
from w2v_xla.inference.pauses import at_pauses
from w2v_xla.inference.tuning import text_of
from w2v_xla.lm.search import open_language_model
from w2v_xla.objectives.ctc.text import Alphabet

_LONG_SECONDS = 1_800


def language_model(folder: Path, speech: Path) -> dict[str, float]:
    """Tunes on every other speaker of valid/, and scores the rest. The speeds are in times real time."""
    texts = {speech / "valid" / name: text for name, text in valid_transcripts(speech).items()}
    tuning = sorted({path.parent.name for path in texts})[::2]
    rows = (
        {"audio_filepath": str(path.absolute()), "text": texts[path]} for path in texts if path.parent.name in tuning
    )
    write_json_rows(str(folder / "valid.jsonl"), rows)
    options = ("--data", folder / "valid.jsonl", "--out", folder / "lm", "--device=cpu", "--precision=fp32")
    subprocess.run(our_command("lm", RELEASED, speech / "transcribed", *options), check=True)

    scored = [path for path in texts if path.parent.name not in tuning]
    model = w2v_xla.load_model(RELEASED)
    config, alphabet = model.config, Alphabet(model.config.ctc)
    emissions = model.emissions([soundfile.read(path, dtype="float32")[0] for path in scored])
    searcher, frame_seconds = (
        open_language_model(str(folder / "lm"), alphabet),
        config.head_hop / config.data.sample_rate,
    )

    def search(recordings: list[np.ndarray]) -> tuple[list[str], float]:
        start = time.perf_counter()
        heard = [text_of(list(at_pauses([each], alphabet, config)), searcher, alphabet) for each in recordings]
        return heard, sum(map(len, recordings)) * frame_seconds / (time.perf_counter() - start)

    def wer(heard: list[str]) -> float:
        return jiwer.wer(references, list(map(alphabet.normalised, heard)))

    references = [alphabet.normalised(texts[path]) for path in scored]
    heard, speed_clips = search(emissions)
    frames = itertools.cycle(np.concatenate(emissions))
    _, speed_long = search([np.stack(list(itertools.islice(frames, round(_LONG_SECONDS / frame_seconds))))])
    return {
        "greedy_wer": wer([text_of([each], None, alphabet) for each in emissions]),
        "lm_wer": wer(heard),
        "words": sum(len(each.split()) for each in references),
        "speed_clips": speed_clips,
        "speed_long": speed_long,
    }
