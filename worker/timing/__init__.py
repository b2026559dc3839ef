"""Timing a call on the worker's device."""
