"""The README.md of an export for transformers. It names no path, as it is likely to be published."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from w2v_xla import storage
from w2v_xla.config import Config
from w2v_xla.families.base import Family

_RECOGNISER = """\
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", model="PATH_OR_NAME")
print(recognise("speech.flac")["text"])"""
_BY_PROCESSOR = """\
import soundfile
from transformers import {0.processor}, {0.recogniser_class}

processor = {0.processor}.from_pretrained("PATH_OR_NAME")
model = {0.recogniser_class}.from_pretrained("PATH_OR_NAME")
speech, rate = soundfile.read("speech.flac")
print(processor.decode(model.generate(**processor(speech, sampling_rate=rate)))[0])"""
_ENCODER = """\
from transformers import {0.feature_extractor}, {0.encoder_class}

extractor = {0.feature_extractor}.from_pretrained("PATH_OR_NAME")
encoder = {0.encoder_class}.from_pretrained("PATH_OR_NAME")"""


class Training(NamedTuple):
    """Holds what is known of a model from a run of ours."""

    update: int
    validation: Mapping[str, Any]  # of these very weights, or empty


def licence_in(folder: str) -> str | None:
    """Returns the licence that a folder's card names in its header."""
    card = storage.read_bytes(path) if storage.is_file(path := storage.join(folder, "README.md")) else b""
    header = re.match(r"\s*---(.*?)\n---", card.decode("utf-8-sig", "replace"), re.DOTALL)
    try:
        licence = yaml.safe_load(header[1])["license"] if header else None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, RecursionError):  # The export's card then asks for one.
        return None
    names = licence if isinstance(licence, list) else [licence]
    return ", ".join(name for name in names if isinstance(name, str)) or None


def model_card(config: Config, family: Family, training: Training | None) -> str:
    model, recognises = config.model, config.objective == "ctc"
    task = "automatic-speech-recognition" if recognises else "feature-extraction"
    facts = {
        "Input": f"mono audio at {config.data.sample_rate:,} Hz",
        "Encoder": f"{model.encoder_layers} layers of width {model.encoder_embed_dim}",
    }
    if training:
        facts["Training"] = f"{training.update:,} updates of {config.train.batch_seconds:g} s of audio"
    if training and (validation := training.validation).get("wer") is not None:
        facts["Validation"] = (
            f"WER {validation['wer']:.2%} and CER {validation['cer']:.2%} on {validation['clips']:,} clips, decoded "
            "greedily. The checkpoint may have been chosen by these clips, so they are no test set."
        )
        if missing := validation.get("missing_clips"):
            facts["Validation"] += f" Another {missing:,} could not be scored."
    licence = f"license: {json.dumps(model.licence)}\n" if model.licence else ""
    example = _ENCODER if not recognises else _RECOGNISER if family.works_in_pipeline else _BY_PROCESSOR
    sections = [
        f"---\nlibrary_name: transformers\n{licence}pipeline_tag: {task}\ntags: [{family.model_type}, w2v_xla]\n---",
        f"# {family.title}, {'fine-tuned with CTC' if recognises else 'pretrained'}",
        f"{'Trained' if training else 'Converted'} with w2v_xla.",
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        f"```python\n{example.format(family)}\n```",
    ]
    if recognises:
        sections.append(f"Its alphabet:\n\n    {json.dumps(config.ctc.alphabet, ensure_ascii=False)}")
    sections.append(
        f"Before you publish it, add its languages and its data{'' if licence else ', and its licence'}. "
        "The licence of a model that it started from still applies."
    )
    return "\n\n".join(sections) + "\n"
