"""Compares two traces."""
