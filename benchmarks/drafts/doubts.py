"""Whether w2v-eval finds wrong transcripts, and whether a word's confidence tells that it is wrong."""

import json
import subprocess
from pathlib import Path

import jiwer
import numpy as np

from benchmarks.drafts.clips import training_clips, validation_clips
from benchmarks.processes import our_command
from benchmarks.transcribing import RELEASED
from w2v_xla import load_model

CLIPS, FIRST = 500, 30
_OTHER_LANGUAGES = (
    "DER ALTE MANN GING JEDEN MORGEN MIT SEINEM HUND ZUM FLUSS HINUNTER UND SAH DEN BOOTEN ZU",
    "LA VECINA DEJO LAS LLAVES DEBAJO DE LA MACETA ANTES DE SALIR AL MERCADO CON SU HERMANA",
    "WATOTO WALIKWENDA SOKONI ASUBUHI KUNUNUA MATUNDA NA SAMAKI KWA AJILI YA BIBI YAO",
    "KEMARIN SORE KAMI DUDUK DI DEPAN RUMAH SAMBIL MENUNGGU HUJAN BERHENTI",
    "DE KINDEREN LIEPEN LANGS HET WATER NAAR SCHOOL TERWIJL HET ZACHT BEGON TE REGENEN",
    "ВЕЧЕРОМ МЫ ДОЛГО СИДЕЛИ НА КУХНЕ И ГОВОРИЛИ О ПРОШЛОМ ЛЕТЕ",  # noqa: RUF001
)
_SWAPPED, _CUT_SHORT = 8, 6


def planted_transcripts(folder: Path, speech: Path) -> dict[str, float]:
    """Swaps four pairs of transcripts, takes the last quarter to half off six, and puts six in other languages."""
    rng, rows = np.random.default_rng(0), [*validation_clips(speech), *training_clips(speech)][:CLIPS]
    planted = [rows[n] for n in rng.choice(CLIPS, _SWAPPED + _CUT_SHORT + len(_OTHER_LANGUAGES), replace=False)]
    texts = [row["text"] for row in planted[:_SWAPPED]][::-1]
    for words in (row["text"].split() for row in planted[_SWAPPED : _SWAPPED + _CUT_SHORT]):
        texts.append(" ".join(words[: max(1, int(rng.uniform(0.5, 0.75) * len(words)))]))
    for row, text in zip(planted, [*texts, *_OTHER_LANGUAGES], strict=True):
        row["text"] = text
    (folder / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ("--data", folder / "clips.jsonl", "--out", folder / "errors")
    subprocess.run(our_command("evaluate", RELEASED, *data, "--device=cpu"), check=True)
    ranked = [json.loads(line)["audio_filepath"] for line in (folder / "errors/clips.jsonl").read_text().splitlines()]
    places = [ranked.index(row["audio_filepath"]) + 1 for row in planted]
    return {
        "clips": len(ranked),
        "planted": len(planted),
        "found": sum(x <= FIRST for x in places),
        "last": max(places),
    }


def word_confidence(speech: Path) -> dict[str, float]:
    """The area under the ROC curve is the chance that a right word has a higher confidence than a wrong one."""
    model, confidences, is_right = load_model(RELEASED), [], []
    for row in validation_clips(speech):
        transcript = model.transcribe_file(row["audio_filepath"])
        confidences += (word.confidence for word in transcript.words)
        for chunk in jiwer.process_words(row["text"], transcript.text).alignments[0]:
            is_right += [chunk.type == "equal"] * (chunk.hyp_end_idx - chunk.hyp_start_idx)
    right, wrong = np.array(confidences)[is_right], np.array(confidences)[np.logical_not(is_right)]
    area = (1 + np.sign(right[:, None] - wrong).mean()) / 2
    return {"words": len(confidences), "area": area, "mean": np.mean(confidences), "right": np.mean(is_right)}
