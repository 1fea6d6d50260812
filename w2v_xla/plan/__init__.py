"""What a run will do and whether it fits, found without weights and without a TPU."""
