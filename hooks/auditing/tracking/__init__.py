"""Taint tracking: follows a suspect value from record to record, to learn what it leads to."""
