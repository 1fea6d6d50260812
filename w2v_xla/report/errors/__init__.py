"""What w2v-eval --out writes: the clips in the order of their doubt, and a page of a recogniser's errors."""
