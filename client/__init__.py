"""Send work to a pool of devices.

with Client() as client:
    print(client.audit(train_step, args=(model, batch)))
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opscope.client.client import Client
    from opscope.client.cluster.local import LocalCluster
    from opscope.client.comparison.compare import compare
    from opscope.client.errors import (
        BrokerLost,
        DeadlineExceeded,
        NoSuchDevice,
        OpscopeError,
        Overloaded,
        Refused,
        RemoteError,
        WorkerCrashed,
    )
    from opscope.client.in_process import audit
    from opscope.client.jobs.measure import Timing
    from opscope.client.own_watch import watch
    from opscope.client.report.report import Report
    from opscope.client.request import Script

__all__ = [
    "BrokerLost",
    "Client",
    "DeadlineExceeded",
    "LocalCluster",
    "NoSuchDevice",
    "OpscopeError",
    "Overloaded",
    "Refused",
    "RemoteError",
    "Report",
    "Script",
    "Timing",
    "WorkerCrashed",
    "audit",
    "compare",
    "watch",
]

# Loaded on first use, so that `opscope --help` and the pytest plugin import next to nothing.
_HOMES = {
    "Client": "client",
    "LocalCluster": "cluster.local",
    "Report": "report.report",
    "Script": "request",
    "Timing": "jobs.measure",
    "audit": "in_process",
    "compare": "comparison.compare",
    "watch": "own_watch",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
