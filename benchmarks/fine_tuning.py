"""The cost of the CTC loss, and the error rates that fine-tuning reaches on real speech."""

import json
import subprocess
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soundfile

from benchmarks.processes import our_command, run_sides
from benchmarks.recognisers import error_rates, train, valid_transcripts
from benchmarks.transcribing import RELEASED
from w2v_xla.config import DataConfig
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.fairseq import write_manifest, write_transcripts
from w2v_xla.data.sources import open_corpus
from w2v_xla.data.synthetic import synthetic_speech
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT

# The encoder stays as it is, so a short run at a high rate will do.
_NEW_HEAD = (
    *("ctc.new_head=true", "train.max_updates=200", "ctc.freeze_fraction=1", "optimizer.lr=5e-3"),
    *("train.batch_seconds=35", "train.device_batch_seconds=35", "train.log_every=20", "ctc.favour_blank=false"),
    *("masking.mask_prob=0", "masking.mask_channel_prob=0", "model.encoder_layerdrop=0", "train.precision=bf16"),
)


def write_transcribed(speech: Path, folder: Path) -> Path:
    """Manifests with their .wrd files, of transcribed/ and valid/."""
    texts = valid_transcripts(speech)
    transcribed = open_corpus(str(speech / "transcribed"), "train", DataConfig(), reading=Reading(16_000))
    valid = open_corpus(str(speech / "valid"), "valid", DataConfig())
    valid = valid.with_texts(texts[valid.name(clip)] for clip in range(len(valid)))
    for split, table in {"train": transcribed, "valid": valid}.items():
        for write in (write_manifest, write_transcripts):
            write(str(folder / f"{split}.tsv"), table, range(len(table)))
    return folder


def loss_share(folder: Path, layers: int) -> dict[str, Any]:
    """On XLA's CPU device, for two clips of 15.6 s."""
    waveforms = np.stack([synthetic_speech(np.random.default_rng(row), 250_000) for row in range(2)])
    return run_sides(["w2v_xla"], folder, waveforms, OFFLINE_ENVIRONMENT, task="ctc_loss", device="xla", layers=layers)


def new_head(folder: Path, speech: Path) -> dict[str, Any]:
    """The released model's error rates, in both tools, and with a head of our training in place of its own."""
    import transformers

    data = write_transcribed(speech, folder / "data")
    command = our_command("transcribe", RELEASED, data / "valid.tsv", "--json", "--device=cpu", "--precision=fp32")
    ours = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    recognise = transformers.pipeline("automatic-speech-recognition", RELEASED, device="cpu")
    theirs = [recognise(soundfile.read(line["path"], dtype="float32")[0])["text"].split() for line in ours]
    references, texts = (data / "valid.wrd").read_text().splitlines(), list(map(" ".join, theirs))
    same = sum(line["text"] == text for line, text in zip(ours, texts))
    seconds = train("ctc_1h", folder / "run", "--init-from", RELEASED, f"data.train={data}", "data.valid=", *_NEW_HEAD)
    return {
        "transformers": {"wer": jiwer.wer(references, texts), "cer": jiwer.cer(references, texts)},
        "w2v_xla": {"same_transcripts": same / len(ours), **error_rates(RELEASED, data)},
        "a new head": {"seconds": seconds, **error_rates(folder / "run", data)},
    }
