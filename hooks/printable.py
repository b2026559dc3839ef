"""Keeps users' text from steering a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """`text` on one line, with escape sequences and other control characters spelt out as Python does."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
