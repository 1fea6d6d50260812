"""Omnilingual's recognisers as transformers has them: wav2vec 2.0 Large, less its weight norm."""
