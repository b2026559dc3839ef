"""Shared memory between a client and the workers on its host."""
