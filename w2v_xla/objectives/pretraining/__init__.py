"""wav2vec 2.0's own task: telling each masked frame's quantized target from its negatives."""
