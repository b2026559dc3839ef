"""Which cells a sweep has."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

from opscope.client.errors import UsageError
from opscope.client.report.wording import listing
from opscope.hooks.ops.traits import plain_name
from opscope.worker.cases.case import dtype_named
from opscope.worker.sweep.cell import Cell

DTYPES = (
    *("float32", "bfloat16", "float16", "float64", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)


def dtypes_named(words: Sequence[str]) -> list[str]:
    for word in words:
        if dtype_named(word) is None:
            raise UsageError(f"--dtypes: {word[:40]!r} is no dtype; choose among {', '.join(DTYPES)}")
    return list(dict.fromkeys(filter(None, map(dtype_named, words))))


def cells_of(ops: Mapping[str, Sequence[str]], dtypes: Sequence[str]) -> list[Cell]:
    """One for each op and each of `dtypes` that it is defined for."""
    return [Cell(op, dtype) for op, defined in ops.items() for dtype in dtypes if dtype in defined]


def chosen_ops(known: Sequence[str], words: Sequence[str], source: str) -> set[str]:
    """An op's in-place form counts as the op. Without `words`, all are chosen."""
    plain = {plain_name(op) for op in known}
    for word in words:
        if plain_name(word) not in plain:
            close = difflib.get_close_matches(word.rpartition(".")[2][:60], known)
            hint = f"; it has {listing(close)}" if close else ". Ops are named as in a trace, such as softmax"
            raise UsageError(f"--ops: {source} has no op {word[:60]!r}{hint}")
    wanted = {plain_name(word) for word in words} or plain
    return {op for op in known if plain_name(op) in wanted}
