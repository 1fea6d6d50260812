"""wav2vec 2.0, XLS-R and their like: convolutions on the waveform, then a transformer."""
