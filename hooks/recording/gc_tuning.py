"""Keeps Python's garbage collector from walking a large trace again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_PER_COLLECTION = 15_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Python times its garbage collections by counting allocations, and records take very many."""
    usual = gc.get_threshold()
    raised = (_ALLOCATIONS_PER_COLLECTION, *usual[1:])
    is_ours = 0 < usual[0] < raised[0]
    if is_ours:
        gc.set_threshold(*raised)
    try:
        yield
    finally:
        if is_ours and gc.get_threshold() == raised:
            gc.set_threshold(*usual)
