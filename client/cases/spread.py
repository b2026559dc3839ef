"""Spreads requests over the pool. Only a few wait in the broker, which others share."""

from __future__ import annotations

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from opscope.client.client import Client
from opscope.client.errors import BrokerLost, NoSuchDevice, OpscopeError, Overloaded
from opscope.client.future import RequestFuture

K = TypeVar("K")

OVERHEAD_SECONDS = 600.0
"""What a request may take beyond its calls' timeouts: for imports, the reference and timing."""
_REQUESTS_PER_WORKER = 4
_BUSY_POOL_SECONDS = 0.2


def spread(
    client: Client, waiting: deque[K], submit: Callable[[K], RequestFuture]
) -> Iterator[tuple[K, Any, dict[str, Any]]]:
    """Gives each item as it ends, with its result or its `OpscopeError`, and where and how long it ran.

    The caller may add to `waiting` between two items.
    """
    window = widest = _REQUESTS_PER_WORKER * max(2, len(client.workers()))
    running: dict[Future[Any], K] = {}
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    outage: OpscopeError | None = None
    while waiting or running:
        if waiting and len(running) < window:
            item = waiting.popleft()
            if outage:
                yield item, outage, {}
            else:
                future = submit(item)
                running[future] = item
                future.add_done_callback(ended.put)
            continue
        future = ended.get()
        item, error, info = running.pop(future), future.exception(), future.info
        if isinstance(error, Overloaded):  # It never ran, and other people's work is no error of ours.
            waiting.appendleft(item)
            window = max(len(running), 1)
            time.sleep(0 if running else _BUSY_POOL_SECONDS)
            continue
        if isinstance(error, BrokerLost | NoSuchDevice):
            outage = error
        window = min(window + 1, widest)
        place = {"device": info.device, "host": info.host, "seconds": round(info.ran, 6)} if info else {}
        yield item, error if isinstance(error, OpscopeError) else future.result(), place
