"""Requests that take several devices at once."""
