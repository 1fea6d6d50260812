"""facebook/wav2vec2-base-960h, by name, on real speech."""

import copy

import jiwer
import numpy as np
import pytest
import soundfile
import torch

from tests.helpers import DEVICES, relative_error
from w2v_xla import convert_model, load_model
from w2v_xla.data.transforms import normalize

NAME = "facebook/wav2vec2-base-960h"
COMMIT = "22aad52d435eb6dbaf354bdad9b0da84ce7d6156"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original():
    import transformers

    return transformers.Wav2Vec2ForCTC.from_pretrained(NAME, revision=COMMIT).eval()


def clips(speech):
    for path in sorted((speech / "valid").rglob("*.flac")):
        yield path, torch.from_numpy(normalize(soundfile.read(path, dtype="float32")[0]))[None]


@DEVICES
@torch.no_grad()
def test_hidden_states_match_transformers_alone_and_in_a_padded_bucket(original, speech, device):
    path, clip = min(clips(speech), key=lambda item: item[1].numel())
    # In double precision: in fp32, transformers' own rounding moves this model's last layer by 7e-5.
    expected = torch.cat(copy.deepcopy(original).double()(clip.double(), output_hidden_states=True).hidden_states)
    model, length = load_model(f"{NAME}@{COMMIT}", device=device), clip.shape[1]
    backend = model._backend
    bucket = torch.randn(2, length + 9000)
    bucket[0, :length] = clip
    results = [np.concatenate(list(model.stream_file(path, range(13))), axis=1)]
    for waveforms, lengths in ((clip, [length]), (bucket, [length, length + 9000])):
        states = model.module.encoder.hidden_states(backend.put(waveforms), backend.put(torch.tensor(lengths)))
        results.append(backend.fetch([torch.stack(list(states))])[0][:, 0, : expected.shape[1]])
    for states in results:
        assert max(relative_error(ours, theirs) for ours, theirs in zip(states, expected, strict=True)) < 1e-4


@torch.no_grad()
def test_it_gives_transformers_transcripts_and_is_exported_as_it_came(original, speech, tmp_path):
    """A clip of each speaker. The benchmark's new_head compares all."""
    import transformers

    convert_model(f"{NAME}@{COMMIT}", tmp_path / "hf", "hf")
    exported = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path / "hf")
    weights = [
        {k: v for k, v in model.state_dict().items() if "masked_spec" not in k} for model in (exported, original)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    processor = transformers.AutoProcessor.from_pretrained(NAME, revision=COMMIT)
    again = transformers.AutoProcessor.from_pretrained(tmp_path / "hf")
    assert again.tokenizer.get_vocab() == processor.tokenizer.get_vocab()
    references = dict(line.split("\t") for line in (speech / "valid-transcripts.tsv").read_text().splitlines())
    model, spoken, heard = load_model(f"{NAME}@{COMMIT}"), [], []
    for path in sorted((speech / "valid").rglob("*.flac"))[::6]:
        inputs = processor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
        heard.append(model.transcribe_file(path).text)
        assert heard[-1].split() == processor.decode(original(**inputs).logits[0].argmax(-1)).split()
        spoken.append(references[str(path.relative_to(speech / "valid"))])
    assert jiwer.wer(spoken, heard) < 0.15
