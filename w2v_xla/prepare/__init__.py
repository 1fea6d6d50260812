"""Does the work of w2v-manifest: it makes manifests, segments of speech and shards from corpora."""
