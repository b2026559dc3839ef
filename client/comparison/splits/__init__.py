"""Compares runs that split the work differently, by the tensors that pass between their modules."""
