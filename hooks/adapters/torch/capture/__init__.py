"""Brings PyTorch's calls and gradients to the recorder."""
