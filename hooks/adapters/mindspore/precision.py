"""The MindSpore settings that lower an op's precision."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mindspore import _c_expression
from mindspore._c_expression import MixedPrecisionType
from mindspore._c_expression.amp import get_curr_amp_strategy

from opscope.hooks.tensors.formats import ENGINES, as_settings
from opscope.hooks.vendors.registry import precision_reader

_BEFORE_910B = ("ascend910", "ascend310", "ascend310p")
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


def settings_in_force(accelerators: Iterable[str]) -> dict[str, Any]:
    """MindSpore may cast an op's inputs to the dtype of `autocast`, without a call that could be seen."""
    strategy = get_curr_amp_strategy()
    lowered = _thread.lowered if strategy is None else str(strategy.get_amp_dtype()).lower()
    settings = {} if lowered is None else {"autocast": lowered}
    for kind in accelerators:
        settings |= as_settings(precision_reader(kind, "mindspore")(0))
    return settings


def npu(index: int) -> dict[str, str]:
    """What an Ascend chip may round float32 to. A switch that has not been set reads as empty."""
    if _c_expression.MSContext.get_instance().get_ascend_soc_version() in _BEFORE_910B:
        return dict.fromkeys(ENGINES, "fp16")
    switches = _c_expression.AscendOpPrecisionConf.get_instance()
    matmul = "hf32" if switches.matmul_allow_hf32() == "1" else ""
    return {"matmul": matmul, "conv": "" if switches.conv_allow_hf32() == "0" else "hf32", "rnn": matmul}
