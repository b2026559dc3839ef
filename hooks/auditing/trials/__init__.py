"""Calls that are made by themselves, for a sweep or to explain a finding: run, laid out anew, and shrunk."""
