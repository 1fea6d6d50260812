"""Fine-tuning for speech recognition: a letter or a blank for each frame."""
