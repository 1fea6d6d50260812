"""Weights and recipes, to and from fairseq and transformers, and from fairseq2."""

MODEL_KINDS = (
    "a run folder, one of its checkpoints, a .pt of fairseq or fairseq2, a transformers folder, or a Hugging Face "
    "model name, perhaps with @revision"
)
