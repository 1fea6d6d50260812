"""Records small random models of fairseq2 0.8, and their features, as its own Python sees them:

python tests/reference/record_fairseq2.py tests/reference
"""

import sys

import torch
from fairseq2.models.transformer import TransformerNormOrder
from fairseq2.models.wav2vec2 import Wav2Vec2Config, create_wav2vec2_model
from fairseq2.nn import BatchLayout

for kind in ("large", "base"):
    config, is_large = Wav2Vec2Config(final_dim=6, quantized_dim=12, num_codebook_entries=5), kind == "large"
    encoder = config.encoder_config
    encoder.model_dim, encoder.ffn_inner_dim, encoder.num_encoder_layers = 32, 8, 2
    encoder.num_encoder_attn_heads, encoder.pos_conv_kernel_size, encoder.feature_dim = 16, 8, 8
    encoder.feature_extractor_layer_descs = [(8, *layer[1:]) for layer in encoder.feature_extractor_layer_descs]
    if is_large:  # What its large_lv60k changes, which Omnilingual's models are built on.
        encoder.layer_norm_features, encoder.norm_order = False, TransformerNormOrder.PRE
        encoder.feature_extractor_bias = encoder.feature_extractor_layer_norm_convs = True
    torch.manual_seed(0)
    model = create_wav2vec2_model(config).eval()
    with torch.no_grad():
        for weight in model.parameters():  # So that no two norms or biases are alike.
            weight += 0.2 * torch.randn_like(weight)
        waveform = torch.randn(1, 6000)
        heard = torch.nn.functional.layer_norm(waveform, waveform.shape) if is_large else waveform
        features = model.encoder(*model.encoder_frontend(heard, BatchLayout.of(heard)))
        unprojected = model.encoder_frontend.extract_features(heard, BatchLayout.of(heard))[0]
        targets = model.final_target_proj(model.quantizer(unprojected).quantized_vectors)
        recording = {"waveform": waveform, "features": features, "predictions": model.final_proj(features)}
    saved = {"model": model.state_dict(), "fs2": True, "recording": recording | {"targets": targets}}
    torch.save(saved, f"{sys.argv[1]}/fairseq2_{kind}.pt")
