"""N-gram language models: building one from text, storing it, and searching a recogniser's emissions with it."""
