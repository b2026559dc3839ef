"""Experiments on a wrong call: what mends it, where it is wrong, and how small it can be made."""
