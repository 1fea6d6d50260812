"""w2v-check: whether this machine trains correctly, before a real run is spent on finding out."""
