"""What is particular to Omnilingual's recognisers: their alphabets, in transformers' files and beside fairseq2's."""

import json
import sys

import pytest
import torch
import transformers

from tests.families import PIECES, save_pieces, save_recogniser
from tests.helpers import relative_error, waveform
from tests.test_continuing import HEADS, LARGE_KIND
from w2v_xla import W2vError, convert_model, load_model
from w2v_xla.convert.fast_tokenizer import fast_tokenizer_files
from w2v_xla.objectives.ctc.settings import CtcConfig

CLIP = waveform(6_000)
WRITTEN = ["", " ", *"abcéжю'", "<s>", "</s>", "<unk>"]


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def test_it_writes_what_its_processor_does_on_normalised_audio(tmp_path):
    theirs = save_recogniser("omnilingual", tmp_path)
    theirs.ctc_head.bias.data[-3:] = -100  # As in a trained model, the special tokens are never written.
    theirs.save_pretrained(tmp_path)
    edit(tmp_path / "processor_config.json", lambda x: x["feature_extractor"].update(do_normalize=True))
    processor, ours = transformers.AutoProcessor.from_pretrained(tmp_path), load_model(tmp_path)
    inputs = processor(CLIP / 100, sampling_rate=16_000)
    assert relative_error(ours.emissions([CLIP / 100])[0], theirs(**inputs).logits[0].log_softmax(1).detach()) < 1e-4
    (heard,) = processor.decode(theirs.generate(**inputs), skip_special_tokens=True)
    assert ours.symbols == WRITTEN and ours.transcribe(CLIP / 100).text.split() == heard.split() != []


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("config.json", lambda x: x["audio_config"].update(hidden_act="relu"), "hidden_act=relu"),
        ("config.json", lambda x: x["audio_config"].update(num_conv_pos_embeddings=7), "must be even"),
        ("config.json", lambda x: x.update(model_type="omniasr"), r"Omnilingual \(omniasr_ctc\)"),
        ("config.json", lambda x: x.update(blank_token_id=40), "blank_token_id=40"),
        ("tokenizer.json", lambda x: x["model"]["vocab"].append(["z", 0]), "has 13 tokens"),
        ("tokenizer.json", lambda x: x["model"]["vocab"][2].__setitem__(0, "\u2581the"), "pieces of words"),
        ("tokenizer.json", lambda x: x.pop("model"), "does not give a token"),
    ],
)
def test_what_cannot_be_read_is_named(file, change, said, tmp_path):
    save_recogniser("omnilingual", tmp_path)
    edit(tmp_path / file, change)
    with pytest.raises(W2vError, match=said):
        load_model(tmp_path).transcribe(CLIP)


@pytest.mark.parametrize(
    ("labels", "alphabet", "text", "outputs"),
    [
        ("letters", [" ", "c", "h", "ch", "|"], "ch h|c", [4, 1, 3, 5, 2]),
        ("symbols", ["sh", "s", "h"], "sh s h", [1, 2, 3]),
    ],
)
def test_an_exported_tokenizer_spells_as_we_do(labels, alphabet, text, outputs, tmp_path):
    for name, content in fast_tokenizer_files(CtcConfig(labels=labels, alphabet=alphabet), "").items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer = transformers.ParakeetTokenizer.from_pretrained(tmp_path)
    assert tokenizer(text).input_ids == outputs
    assert tokenizer.decode([each for output in outputs for each in (output, output, 0)]) == text


@pytest.fixture
def from_fairseq2(tmp_path):
    """Is fairseq2's recorded encoder under a head, with the log-probabilities that the two give its waveform."""
    saved, head = torch.load(LARGE_KIND), torch.nn.Linear(32, len(PIECES))
    weights = {name: x for name, x in saved["model"].items() if name.startswith("encoder")}
    torch.save({"model": weights | head.state_dict(prefix="final_proj.")}, tmp_path / "ctc.pt")
    recorded = saved["recording"]
    return tmp_path / "ctc.pt", recorded["waveform"][0], head(recorded["features"][0]).log_softmax(1).detach()


def test_fairseq2s_head_is_read_with_the_tokenizer_beside_it_that_fits(from_fairseq2, tmp_path):
    path, clip, expected = from_fairseq2
    save_pieces(tmp_path / "other.model", [*PIECES, "z"])
    (tmp_path / "weights.model").write_text("no tokenizer")
    for space in (" ", "\u2581"):
        save_pieces(tmp_path / "tokenizer.model", [piece.replace(" ", space) for piece in PIECES])
        ours = load_model(path, overrides=[HEADS])
        assert ours.symbols == WRITTEN and relative_error(ours.emissions([clip])[0], expected) < 1e-5
    convert_model(path, tmp_path / "out", "hf", overrides=[HEADS])
    heard = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "out"), device="cpu")(clip.numpy())
    assert heard["text"].split() == ours.transcribe(clip).text.split() != []


def test_without_one_such_tokenizer_fairseq2s_head_is_not_guessed(from_fairseq2, tmp_path, monkeypatch):
    def assert_only_features(said):
        model = load_model(from_fairseq2[0], overrides=[HEADS])
        assert model.features(CLIP).shape[1] == 32
        with pytest.raises(W2vError, match=said):
            model.transcribe(CLIP)

    assert_only_features(r"a \.model file of 12 pieces")
    save_pieces(tmp_path / "first.model")
    save_pieces(tmp_path / "second.model", [piece.replace("a", "z") for piece in PIECES])
    assert_only_features(r"first\.model, second\.model")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert_only_features(r"pip install '\.\[fairseq2\]'")
