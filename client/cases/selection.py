"""Which cases `-k PATTERN` chooses."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase


def chosen(name: str, pattern: str) -> bool:
    """A word is a part of the name, or a glob for all of it. `and`, `or` and `not` join words."""
    return any(
        all(_matches(name.lower(), word) for word in re.split(r"\s+and\s+", alternative))
        for alternative in re.split(r"\s+or\s+", pattern.strip().lower())
    )


def _matches(name: str, word: str) -> bool:
    if word.startswith("not "):
        return not _matches(name, word.removeprefix("not ").lstrip())
    return word in name or fnmatchcase(name, word)
