"""Reads tensors that are on an accelerator."""
