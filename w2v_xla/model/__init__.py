"""The encoder, and the parts that models are made of, at static shapes: tensors in, tensors out.

Shapes in docstrings: B rows, S samples, T frames, C channels, M slots for masked frames, N candidates for
negatives, G micro-batches.
"""
