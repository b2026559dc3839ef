"""The MindSpore settings that lower an op's precision."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mindspore._c_expression import MixedPrecisionType
from mindspore._c_expression.amp import get_curr_amp_strategy

_LOWERED = {MixedPrecisionType.FP16: "float16", MixedPrecisionType.BF16: "bfloat16"}


class _ThreadState(threading.local):
    lowered: str | None = None
    """The dtype that the innermost cell with `to_float` casts its ops' inputs to."""


_thread = _ThreadState()


@contextmanager
def inside(cell: Any) -> Iterator[None]:
    """To be entered while `cell` runs."""
    outer = _thread.lowered
    if cell.mixed_precision_type is not None:
        _thread.lowered = _LOWERED.get(cell.mixed_precision_type)
    try:
        yield
    finally:
        _thread.lowered = outer


def settings_in_force() -> dict[str, Any]:
    """MindSpore may cast an op's inputs to the dtype of `autocast`, without a call that could be seen."""
    strategy = get_curr_amp_strategy()
    lowered = _thread.lowered if strategy is None else str(strategy.get_amp_dtype()).lower()
    return {} if lowered is None else {"autocast": lowered}
