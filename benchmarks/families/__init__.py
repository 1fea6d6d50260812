"""The families of encoders beside transformers."""
