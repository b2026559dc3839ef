"""Record every op of a model, in any process. No cluster is needed.

with capture() as trace:
    model(x).sum().backward()
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opscope.hooks.recording.primitive import wrap_primitive
    from opscope.hooks.trace.capturing import capture, pause, resume, step
    from opscope.hooks.trace.trace import Trace
    from opscope.hooks.vendors.deviation import Deviation
    from opscope.hooks.vendors.vendor import Vendor

__all__ = ["Deviation", "Trace", "Vendor", "capture", "pause", "resume", "step", "wrap_primitive"]

# Loaded on first use, so that a process that only needs the codec starts quickly.
_HOMES = {
    "Deviation": "vendors.deviation",
    "Trace": "trace.trace",
    "Vendor": "vendors.vendor",
    "wrap_primitive": "recording.primitive",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'trace.capturing')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
