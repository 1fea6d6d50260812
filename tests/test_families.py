"""HuBERT, WavLM, MMS, w2v-BERT 2.0 and Omnilingual against transformers, in and out."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers

from tests.families import KINDS, SYMBOLS, inputs_for, save_recogniser
from tests.helpers import (
    DEVICES,
    NO_DROPOUT,
    assert_tensors_agree,
    make_learner,
    relative_error,
    totals_and_gradients,
    waveform,
    weights_of,
)
from w2v_xla import W2vError, convert_model, load_model
from w2v_xla.config.build import checked_copy
from w2v_xla.convert.families import family_of
from w2v_xla.convert.model_card import licence_in
from w2v_xla.convert.names import transformers_name, with_old_weight_norm_names
from w2v_xla.convert.source import read_model
from w2v_xla.data.collater import Row
from w2v_xla.families.w2v_bert import front_end
from w2v_xla.model.ops import along_diagonals

EACH_KIND = pytest.mark.parametrize("kind", KINDS)
# The filterbanks of the first two have an even and an odd number of windows.
CLIPS = [waveform(samples, seed) for seed, samples in enumerate([7_000, 4_300, 1_700])]


@EACH_KIND
def test_every_layers_features_are_transformers_alone_and_in_a_padded_batch(kind, tmp_path):
    theirs, ours = save_recogniser(kind, tmp_path).base_model, load_model(tmp_path)
    padded = torch.stack([torch.from_numpy(np.pad(x, (0, 7_500 - len(x)), constant_values=np.nan)) for x in CLIPS])
    together = list(ours.module.encoder.hidden_states(padded, torch.tensor(list(map(len, CLIPS)))))
    for row, clip in enumerate(CLIPS):
        outputs = theirs(inputs_for(tmp_path, clip), output_hidden_states=True)
        last = outputs.hidden_states[2] if "adapter" in kind else outputs.last_hidden_state  # It is our head's.
        for layer, expected in enumerate([*outputs.hidden_states[:2], last]):
            expected = expected[0].detach()
            assert relative_error(ours.features(clip, layer=layer), expected) < 1e-4
            assert relative_error(together[layer][row, : len(expected)].detach(), expected) < 1e-4


@pytest.mark.slow
@DEVICES
@EACH_KIND
def test_the_ctc_loss_and_its_gradients_are_transformers(kind, device, tmp_path, monkeypatch):
    """Ours are of a padded batch with an empty row, and theirs of each clip alone, in double precision."""
    # Both tools call this, and in fp32 its own rounding moves a gradient by as much as 1e-4.
    ctc_loss = torch.nn.functional.ctc_loss
    monkeypatch.setattr("torch.nn.functional.ctc_loss", lambda x, *a, **k: ctc_loss(x.double(), *a, **k).to(x.dtype))
    theirs, texts = save_recogniser(kind, tmp_path, ctc_loss_reduction="sum"), ["ab c жюю", "é b'c", "a"]
    labels = [torch.tensor([[*map(SYMBOLS.index, text.replace(" ", "|") + "|")]]) for text in texts]
    masks = [{"padding_mask": torch.ones(1, len(x), dtype=int)} if kind == "omnilingual" else {} for x in CLIPS]
    inputs = [inputs_for(tmp_path, x).double() for x in CLIPS]
    losses = [theirs.double()(x, labels=each, **mask).loss for x, each, mask in zip(inputs, labels, masks)]
    sum(losses).backward()
    still = {each.partition("=")[0]: 0 for each in NO_DROPOUT} | {"model.activation_dropout": 0, "masking.mask_prob": 0}
    imported = read_model(str(tmp_path)).config
    still |= dict.fromkeys(imported.flat().keys() & {"ctc.final_dropout", "conformer.conv_dropout"}, 0)
    config = checked_copy(imported, still | {"model.feature_grad_mult": 1})
    learner = make_learner(config, device, {"encoder.mask_embedding": torch.zeros(16)} | weights_of(tmp_path))
    rows = [Row(x, np.random.default_rng(0), text) for x, text in zip([*CLIPS, waveform(0)], [*texts, None])]
    totals, gradients = totals_and_gradients(learner, learner.objective.collater()(rows, 7_500))
    assert float(totals[0]) == pytest.approx(sum(losses).item(), rel=1e-4)
    expected = with_old_weight_norm_names({name: x.grad for name, x in theirs.named_parameters() if x.grad is not None})
    assert not gradients.pop("encoder.mask_embedding").any() and len(gradients) == len(expected)
    expected = {name: expected[transformers_name(name, family_of(config))] for name in gradients}
    assert_tensors_agree(gradients, expected, 1e-4)


@EACH_KIND
def test_an_export_is_its_own_class_in_transformers_with_its_processor_and_licence(kind, tmp_path, capsys):
    theirs, out = save_recogniser(kind, source := tmp_path / "source"), tmp_path / "out"
    (source / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlanguage: [no]\r\nlicense: cc-by-nc-4.0\r\n---\r\n# A model"
    )
    convert_model(source, out, "hf")
    again, info = transformers.AutoModelForCTC.from_pretrained(out, output_loading_info=True)
    assert type(again) is type(theirs) and not any(info.values())
    assert torch.equal(again(inputs_for(out, CLIPS[0])).logits, theirs(inputs_for(source, CLIPS[0])).logits)
    soundfile.write(speech := tmp_path / "speech.wav", CLIPS[0], 16_000, "FLOAT")
    example = (out / "README.md").read_text().split("```")[1].removeprefix("python").replace("PATH_OR_NAME", str(out))
    # From a file, the pipeline would need FFmpeg.
    example = example.replace('recognise("speech.flac")', "recognise(clip)")
    exec(example.replace("speech.flac", str(speech)), {"clip": CLIPS[0]})
    assert capsys.readouterr().out.split() == load_model(out).transcribe(CLIPS[0]).text.split() != []
    assert transformers.AutoProcessor.from_pretrained(out).tokenizer.get_vocab()["ж"] == SYMBOLS.index("ж")
    torch.testing.assert_close(weights_of(out), weights_of(source), rtol=0, atol=0)
    assert 'license: "cc-by-nc-4.0"' in (out / "README.md").read_text()
    with pytest.raises(W2vError, match=r"only wav2vec 2\.0 goes to fairseq"):
        convert_model(source, tmp_path / "model.pt", "fairseq")


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("w2v-bert, adapter", "adapter_stride", 3),
        ("w2v-bert, adapter", "output_hidden_size", 8),
        ("w2v-bert, adapter", "use_intermediate_ffn_before_adapter", True),
        ("omnilingual", "audio_config", {"model_type": "whisper"}),
        ("w2v-bert", "position_embeddings_type", "rotary"),
        ("w2v-bert", "hidden_act", "gelu"),
        ("wavlm", "add_adapter", True),
        ("wavlm", "feat_extract_norm", "batch"),
        ("hubert", "adapter_attn_dim", 4),
        ("hubert", "layer_norm_eps", 1e-6),
        ("mms", "do_stable_layer_norm", False),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(kind, key, value, tmp_path):
    config = save_recogniser(kind, tmp_path).config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(W2vError, match=rf"config\.json: .*{key}"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("---\nlicense: [mit, apache-2.0]\n---", "mit, apache-2.0"),
        ("---\nlicense: {a: b}\n---", None),
        ("---\ndate: 2020-13-45\n---", None),
        ("---\n[\n---", None),
        ("# A model\nlicense: mit", None),
    ],
)
def test_a_cards_licence_is_read_from_its_header_alone(card, licence, tmp_path):
    (tmp_path / "README.md").write_text(card)
    assert licence_in(str(tmp_path)) == licence


def test_another_familys_preprocessor_is_refused(tmp_path):
    save_recogniser("w2v-bert", tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(W2vError, match="feature_extractor_type=Wav2Vec2FeatureExtractor"):
        load_model(tmp_path)


@pytest.fixture
def two_languages(tmp_path):
    """Is laid out as mms-1b-all is: English is in the model's own file, and each language has an adapter."""
    save_recogniser("mms", tmp_path / "mms")
    vocabularies = {"eng": SYMBOLS, "cmn-script_simplified": ["<pad>", "<s>", "</s>", "<unk>", "|", *"你好世界吗了"]}
    for seed, (language, symbols) in enumerate(vocabularies.items()):
        weights = save_recogniser("mms", tmp_path / language, seed, vocab_size=len(symbols)).state_dict()
        adapter = {name: tensor for name, tensor in weights.items() if "adapter" in name or "lm_head" in name}
        safetensors.torch.save_file(adapter, tmp_path / f"mms/adapter.{language}.safetensors")
    nested = {language: {x: place for place, x in enumerate(symbols)} for language, symbols in vocabularies.items()}
    (tmp_path / "mms/vocab.json").write_text(json.dumps(nested))
    transformers.Wav2Vec2CTCTokenizer(tmp_path / "mms/vocab.json", target_lang="eng").save_pretrained(tmp_path / "mms")
    return tmp_path / "mms"


@pytest.mark.parametrize(("language", "letter"), [(None, "ж"), ("eng", "ж"), ("cmn-script_simplified", "你")])
def test_a_language_of_mms_has_its_adapters_its_head_and_its_alphabet(language, letter, two_languages):
    theirs = transformers.Wav2Vec2ForCTC.from_pretrained(two_languages)
    theirs.load_adapter(language or "eng")
    ours = load_model(f"{two_languages}:{language}" if language else two_languages)
    expected = theirs(inputs_for(two_languages, CLIPS[0])).logits[0].log_softmax(1).detach()
    assert relative_error(ours.emissions(CLIPS[:1])[0], expected) < 1e-4
    assert (
        ours.symbols.index(letter) == json.loads((two_languages / "vocab.json").read_text())[language or "eng"][letter]
    )


def test_from_the_hub_one_language_is_fetched_with_weights_of_either_format(two_languages, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        for path in (path for pattern in allow_patterns for path in two_languages.glob(pattern)):
            shutil.copy(path, cache)
        return str(cache)

    (cache := tmp_path / "0123abc").mkdir()
    expected, whole = weights_of(f"{two_languages}:cmn-script_simplified"), two_languages / "model.safetensors"
    torch.save(safetensors.torch.load_file(whole), two_languages / "pytorch_model.bin")
    whole.unlink()
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    torch.testing.assert_close(weights_of("owner/mms@main:cmn-script_simplified"), expected, rtol=0, atol=0)
    assert [path.name for path in cache.glob("adapter*")] == ["adapter.cmn-script_simplified.safetensors"]


def test_a_language_that_a_model_lacks_is_refused(two_languages, recogniser, tmp_path):
    save_recogniser("hubert", tmp_path / "hubert")
    safetensors.torch.save_file({"lm_head.weight": torch.zeros(9, 16)}, two_languages / "adapter.fra.safetensors")
    for source, said in {
        f"{two_languages}:cmn": r"no adapter\.cmn\.safetensors.*cmn-script_simplified",
        f"{two_languages}:fra": "adapter for fra is not one of",
        f"{tmp_path}/hubert:eng": "has no adapters",
        f"{recogniser}:eng": "Leave out :eng",
    }.items():
        with pytest.raises(W2vError, match=said):
            load_model(source)
    (two_languages / "tokenizer_config.json").unlink()
    with pytest.raises(W2vError, match="Choose a language"):
        load_model(two_languages).transcribe(CLIPS[0])


def test_a_folder_whose_name_has_a_colon_is_that_folder(tmp_path):
    save_recogniser("hubert", tmp_path / "12:30")
    assert load_model(tmp_path / "12:30").config.model.stack == "hubert"


def test_filterbanks_survive_products_that_keep_only_8_bits(tmp_path, monkeypatch):
    """A TPU's do. A loud hum beside a faint hiss shows it."""
    save_recogniser("w2v-bert", tmp_path)
    clip = (0.5 * np.sin(np.arange(8_000) / 5) * np.linspace(0.5, 1, 8_000) + waveform(8_000) / 100).astype(np.float32)
    filterbanks, expected = load_model(tmp_path).module.encoder.front_end, inputs_for(tmp_path, clip)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda x, y: x.bfloat16().float().matmul(y.bfloat16().float()))

    def error():
        return relative_error(filterbanks(torch.from_numpy(clip)[None], torch.tensor([8_000]))[0], expected)

    assert error() < 1e-3
    monkeypatch.setattr(front_end, "_exact_product", lambda x, weight: x @ weight)
    assert error() > 1e-2


@pytest.mark.parametrize(("places", "centre"), [(1, 0), (7, 4), (7, 0), (7, 6), (73, 64)])
@pytest.mark.parametrize("frames", [1, 2, 5, 12])
def test_values_are_laid_along_the_diagonals(frames, places, centre):
    x = torch.arange(1.0, 1 + frames * places).view(frames, places)
    expected = [
        [x[i, centre + j - i] if 0 <= centre + j - i < places else 0 for j in range(frames)] for i in range(frames)
    ]
    assert along_diagonals(x, centre).tolist() == expected
