"""Small recognisers of each family, with random weights, as transformers saves them."""

import json

import torch

STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
CONVS = {"conv_dim": [8, 8, 12], "conv_kernel": [10, 6, 4], "conv_stride": [5, 4, 4]}
CONVS |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
DISTANCES = {"num_buckets": 12, "max_bucket_distance": 20}
CONFORMER = {"conv_depthwise_kernel_size": 5, "left_max_position_embeddings": 4, "right_max_position_embeddings": 2}
KINDS = {
    "hubert": ("Hubert", CONVS),
    "hubert, switched": ("Hubert", CONVS | LARGE | {"feat_proj_layer_norm": False, "conv_pos_batch_norm": True}),
    "wavlm": ("WavLM", CONVS | DISTANCES),
    "wavlm, large": ("WavLM", CONVS | LARGE),
    "mms": ("Wav2Vec2", CONVS | LARGE | {"adapter_attn_dim": 4}),
    "w2v-bert": ("Wav2Vec2Bert", CONFORMER),
    "w2v-bert, adapter": ("Wav2Vec2Bert", CONFORMER | {"add_adapter": True}),
    "omnilingual": ("OmniASR", CONVS),
}
SYMBOLS = ["<pad>", "|", *"abcéжю'"]
PIECES = ["<s>", " ", *SYMBOLS[2:], "<pad>", "</s>", "<unk>"]  # Omnilingual's blank is <s>.


def save_pieces(path, pieces=PIECES):
    """Writes a SentencePiece model whose space is a piece as it is, as in Omnilingual's."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.unk_id = 1, pieces.index("<unk>")
    for piece in pieces:
        model.pieces.add(piece=piece, score=-1, type={"<unk>": 2, "<s>": 3, "</s>": 3, "<pad>": 3}.get(piece, 1))
    path.write_bytes(model.SerializeToString())


def save_recogniser(kind, folder, seed=0, **settings):
    """Returns the model. Every weight is drawn, as a norm's ones or a bias's zeros would hide a wrong name."""
    import transformers
    from transformers.convert_slow_tokenizer import OmniASRConverter

    name, own = KINDS[kind]
    if kind == "omnilingual":
        outer = {key: settings.pop(key) for key in ["ctc_loss_reduction"] if key in settings}
        config = transformers.OmniASRCTCConfig(audio_config=STACK | own | settings, vocab_size=len(PIECES), **outer)
    else:
        config = getattr(transformers, f"{name}Config")(**STACK | own | {"vocab_size": len(SYMBOLS)} | settings)
    model = getattr(transformers, f"{name}ForCTC")(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            drawn = torch.randn(tensor.shape, generator=generator) * (
                tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.2
            )
            tensor.copy_(drawn + key.endswith(("norm.weight", "running_var")))
    model.save_pretrained(folder)
    if kind == "omnilingual":  # As transformers' own conversion does.
        save_pieces(folder / "pieces.model")
        pieces = OmniASRConverter(folder / "pieces.model").converted()
        tokenizer = transformers.ParakeetTokenizer(tokenizer_object=pieces, bos_token="<s>", pad_token="<pad>")
        extractor = transformers.OmniASRFeatureExtractor(do_normalize=False)
        transformers.OmniASRCTCProcessor(extractor, tokenizer).save_pretrained(folder)
        return model
    (folder / "vocab.json").write_text(json.dumps({symbol: place for place, symbol in enumerate(SYMBOLS)}))
    if name == "Wav2Vec2Bert":
        transformers.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(folder)
    else:
        transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    return model


def inputs_for(folder, clip):
    """Returns the encoder's input for one clip, less the half-empty frame that filterbanks may end on."""
    import transformers

    inputs = transformers.AutoFeatureExtractor.from_pretrained(folder)(clip, sampling_rate=16_000, return_tensors="pt")
    if "input_features" in inputs:
        return inputs.input_features[:, : int(inputs.attention_mask.sum())]
    return inputs.input_values
