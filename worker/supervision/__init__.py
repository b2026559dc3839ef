"""Keeps one worker process alive on each device of a host."""
