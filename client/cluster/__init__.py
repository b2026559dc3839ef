"""Starts clusters: private ones, and the one that outlives its clients."""
