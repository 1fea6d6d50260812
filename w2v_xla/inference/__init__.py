"""Using a trained model: features, transcripts, validation metrics and linear probes."""
