"""An import uses or rejects every tensor of the encoder, and every config attribute."""

import json
import re

import pytest
import safetensors.torch
import torch

from tests.families import save_recogniser
from tests.helpers import ROOT, relative_error, waveform
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.convert.families import family_in
from w2v_xla.families.base import PRESERVED_ATTRIBUTES
from w2v_xla.model.noise import Noise

# How the names of transformers' WavLM become those of Microsoft's files.
MICROSOFT_NAMES = {
    "masked_spec_embed": "mask_emb",
    r"(conv_layers\.\d)\.conv": r"\1.0",
    "feature_projection.layer_norm": "layer_norm",
    "feature_projection.projection": "post_extract_proj",
    "pos_conv_embed.conv": "pos_conv.0",
    "gru_rel_pos_linear": "grep_linear",
    "gru_rel_pos_const": "grep_a",
    "rel_attn_embed": "relative_attention_bias",
    r"\.attention\.": ".self_attn.",
    r"(encoder\.layers\.\d)\.layer_norm": r"\1.self_attn_layer_norm",
    "feed_forward.intermediate_dense": "fc1",
    "feed_forward.output_dense": "fc2",
}


def save_microsoft_wavlm(model, path, **settings):
    config, weights = model.config, {}
    is_large = config.do_stable_layer_norm
    norm_names = {r"(conv_layers\.\d)\.layer_norm": r"\1.2.1" if is_large else r"\1.2"}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in (MICROSOFT_NAMES | norm_names).items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    cfg = {"extractor_mode": "layer_norm" if is_large else "default", "layer_norm_first": is_large, "normalize": False}
    cfg |= {"encoder_layers": 2, "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24, "encoder_attention_heads": 2}
    cfg |= {"conv_feature_layers": "[(8,10,5), (8,6,4), (12,4,4)]", "conv_bias": is_large, "conv_pos": 8}
    cfg |= {"conv_pos_groups": 2, "relative_position_embedding": True, "gru_rel_pos": True}
    cfg |= {"num_buckets": config.num_buckets, "max_distance": config.max_bucket_distance}
    # The released files have these keys too.
    cfg |= {"expand_attention_head_size": -1, "activation_fn": "gelu", "feature_grad_mult": 0.1, "mask_prob": 0.8}
    cfg |= {f"mask_{axis}selection": "static" for axis in ("", "channel_")}
    cfg |= dict.fromkeys(["mask_length", "mask_channel_length", "mask_min_space", "mask_channel_min_space"], 1)
    cfg |= dict.fromkeys(["dropout", "attention_dropout", "dropout_input", "dropout_features"], 0.1)
    torch.save({"cfg": cfg | {"encoder_layerdrop": 0.05} | settings, "model": weights}, path)


@pytest.mark.parametrize("kind", ["wavlm", "wavlm, large"])
@torch.no_grad()
def test_microsoft_checkpoint_loads_as_wavlm(kind, tmp_path):
    reference, samples = save_recogniser(kind, tmp_path).wavlm, waveform(4000)
    save_microsoft_wavlm(reference, path := tmp_path / "WavLM.pt")
    convert_model(path, tmp_path / "export", "hf")
    expected = reference(torch.from_numpy(samples)[None]).last_hidden_state[0]
    for source in (path, tmp_path / "export"):
        assert relative_error(load_model(source).features(samples), expected) < 1e-4
    for key, named in {"gru_rel_pos": "gru_rel_pos", "relative_position_embedding": "grep_a"}.items():
        save_microsoft_wavlm(reference, path, **{key: False})
        with pytest.raises(W2vError, match=named):
            load_model(path)
    save_microsoft_wavlm(reference, path, expand_attention_head_size=4)
    with pytest.raises(W2vError, match="expand_attention_head_size=4"):
        load_model(path)


@pytest.mark.parametrize("kind", ["hubert", "w2v-bert, adapter", "omnilingual"])
def test_transformers_import_rejects_extra_encoder_tensor_and_accepts_extra_head(kind, tmp_path):
    encoder_prefix, path = save_recogniser(kind, tmp_path).base_model_prefix, tmp_path / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes()) | {"classifier.weight": torch.ones(2)}
    safetensors.torch.save_file(weights, path)
    assert load_model(tmp_path).config.objective == "ctc"
    safetensors.torch.save_file(weights | {f"{encoder_prefix}.lora_A.weight": torch.ones(2)}, path)
    with pytest.raises(W2vError, match=rf"{encoder_prefix}\.lora_A\.weight"):
        load_model(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(W2vError, match=r"adapter_config\.json"):
        load_model(tmp_path)


def test_fairseq2_import_rejects_extra_encoder_tensor(tmp_path):
    saved = torch.load(ROOT / "tests/reference/fairseq2_base.pt")
    saved["model"]["encoder.layers.0.conv.weight"] = torch.ones(2)
    torch.save(saved, tmp_path / "model.pt")
    overrides = ["model.encoder_attention_heads=2", "model.conv_feature_layers=[(8,10,5)]"]
    with pytest.raises(W2vError, match=r"encoder\.layers\.0\.conv\.weight"):
        load_model(tmp_path / "model.pt", overrides=overrides)


@pytest.mark.parametrize(
    ("tensors", "settings", "named"),
    [
        ({"encoder.layers.0.adapter_layer.W_a": torch.ones(2)}, {}, "adapter_layer.W_a"),
        ({}, {"attention_window": 16}, "attention_window=16"),
        ({}, {"crop_seq_to_multiple": 2}, "crop_seq_to_multiple=2"),
    ],
)
def test_fairseq_import_rejects_unsupported_tensor_or_setting(tensors, settings, named, trained_run, tmp_path):
    convert_model(trained_run, path := tmp_path / "model.pt", "fairseq")
    saved = torch.load(path)
    saved["model"] |= tensors
    saved["cfg"]["model"] |= settings
    torch.save(saved, path)
    with pytest.raises(W2vError, match=named):
        load_model(path)


def test_fairseq_import_keeps_fine_tuning_settings(recogniser, tmp_path):
    convert_model(recogniser, path := tmp_path / "model.pt", "fairseq")
    saved = torch.load(path)
    saved["cfg"]["model"] |= {"layerdrop": 0.3, "final_dropout": 0.2}
    torch.save(saved, path)
    convert_model(path, tmp_path / "export.pt", "fairseq")
    config = load_model(tmp_path / "export.pt").config
    assert (config.model.encoder_layerdrop, config.ctc.final_dropout) == (0.3, 0.2)
    saved["cfg"]["model"]["blank_weight"] = 2
    torch.save(saved, path)
    with pytest.raises(W2vError, match="blank_weight=2"):
        load_model(path).transcribe(waveform(4000))


# Read by a family's or a tokenizer's own code, or shown by the tensors' shapes.
READ_ATTRIBUTES = """conv_dim conv_kernel conv_stride num_feat_extract_layers feat_extract_norm audio_config vocab_size
    pad_token_id bos_token_id eos_token_id blank_token_id conformer_conv_dropout feature_projection_input_dim
    add_adapter num_adapter_layers adapter_kernel_size adapter_stride adapter_act output_hidden_size"""
# Used by no model, or only for position embeddings that are rejected.
UNUSED_ATTRIBUTES = "num_ctc_classes rotary_embedding_base max_source_positions"


@pytest.mark.parametrize("name", ["Wav2Vec2", "Hubert", "WavLM", "Wav2Vec2Bert", "OmniASRCTC"])
def test_every_transformers_attribute_is_handled(name):
    """Fails when a release of transformers adds an attribute, or changes the default of one that is mapped."""
    import transformers

    attributes = getattr(transformers, f"{name}Config")().to_dict()
    family = family_in(attributes, name)
    handled = {*family.settings, *family.fixed, *PRESERVED_ATTRIBUTES, *transformers.PretrainedConfig().to_dict()}
    handled |= {*READ_ATTRIBUTES.split(), *UNUSED_ATTRIBUTES.split()}
    attributes |= attributes.get("audio_config", {})
    assert attributes.keys() - handled == set()
    assert all(attributes.get(key, default) == default for key, default in family.defaults.items())


@pytest.mark.parametrize("probability", [0.0, 0.5])
def test_conv_dropout_acts_independently_of_hidden_dropout(probability, tmp_path):
    save_recogniser("w2v-bert", tmp_path, conformer_conv_dropout=probability, layerdrop=0.0, final_dropout=0.0)
    layer, x = load_model(tmp_path).module.encoder.stack.layers[0], torch.randn(1, 9, 16)
    frame_mask, noise = torch.ones(1, 9, dtype=torch.bool), Noise(torch.ones(1, dtype=torch.int32))
    assert torch.equal(layer(x, frame_mask, noise), layer(x, frame_mask, None)) == (probability == 0)


def test_attributes_survive_conversion_and_fine_tuning(transcribed, tmp_path):
    inherited = {"conformer_conv_dropout": 0.3, "mask_time_prob": 0.2, "ctc_loss_reduction": "mean"}
    attributes = inherited | {"final_dropout": 0.25, "hidden_dropout": 0.15, "ctc_zero_infinity": False}
    save_recogniser("w2v-bert", tmp_path / "source", **attributes)
    settings = [f"init_from={tmp_path / 'source'}", f"data.train={transcribed}", f"run_dir={tmp_path / 'run'}"]
    settings += ["device=cpu", "data.num_buckets=1", "data.num_workers=0", "data.max_samples=4500"]
    settings += ["train.batch_seconds=0.6", "train.device_batch_seconds=0.6", "data.max_left_out_fraction=0.9"]
    for update_count in (1, 2):  # The second run resumes from the first's checkpoint.
        train(load_config("ctc_1h", [*settings, "ctc.freeze_fraction=0", f"train.max_updates={update_count}"]))
    for source, expected in (("source", attributes), ("run", inherited)):
        convert_model(tmp_path / source, tmp_path / f"{source}-export", "hf")
        exported = json.loads((tmp_path / f"{source}-export/config.json").read_text())
        assert {key: exported[key] for key in expected} == expected
