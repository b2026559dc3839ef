"""Sweeps one op in one dtype: its samples, their variations, and the checks of each."""
