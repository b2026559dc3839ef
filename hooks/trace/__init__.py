"""Traces: records that are kept, in memory or in a file."""
