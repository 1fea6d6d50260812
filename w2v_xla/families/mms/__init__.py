"""MMS's recognisers: wav2vec 2.0's encoder with a small adapter after each layer."""
