"""HuBERT: wav2vec 2.0's encoder, with two switches."""
