"""WavLM: wav2vec 2.0's encoder, whose attention has a gated bias by distance."""
