"""Tensors as NumPy arrays: their dtypes, number formats, layouts and summaries."""
