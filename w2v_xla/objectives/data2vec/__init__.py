"""data2vec 2.0: from half of the frames, a student predicts what its own average makes of the whole clip."""
