"""Turns a request, with the user's code that it needs, into bytes."""
