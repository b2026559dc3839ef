"""The plain versions of ops that a user gives an audit, each under an op's name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.record import Record

References = Mapping[str, Callable[..., Any] | str]


def check_references(references: References) -> None:
    if not isinstance(references, Mapping):
        raise TypeError(f"references maps an op's name to its plain version, and is not {references!r}")
    for op, reference in references.items():
        if not isinstance(op, str):
            raise TypeError(f"a reference is keyed by a name such as 'my::rms' or 'rms', not by {op!r}")
        if not isinstance(reference, str) and not callable(reference):
            raise TypeError(
                f"the reference for {op!r} must be a callable or 'module:function', not {reference!r}"
            )


def key_for(record: Record | OpCall, keys: Collection[str]) -> str | None:
    """The key that names the record's op. `namespace::name` is more exact than `name`, and wins."""
    function = f".{record.function}."
    exact = [key for key in keys if "::" in key and f".{key.replace('::', '.')}." in function]
    return exact[0] if exact else record.op if record.op in keys else None
