"""A client's requests, from the caller's side. Any exception that leaves a call withdraws its request."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from opscope.broker.protocol import MOST_RANKS
from opscope.client.connection.gang import Gang
from opscope.client.connection.io_loop import IoLoop
from opscope.client.connection.pending_request import PendingRequest
from opscope.client.future import RequestFuture
from opscope.client.request import Request, RequestOptions
from opscope.client.shipping.packing import Packer
from opscope.client.shipping.snapshot import Reference, Snapshot

_MOST_SHARED_PUTS = 24
_FIRST_GANG_ID = 10**12  # Past any other request's. The ranks of a gang need ids in a row.


class Session:
    """Any thread may use it."""

    def __init__(self, address: str, on_close: Callable[[], None]) -> None:
        self.address = address
        self._io = IoLoop(address, on_close)
        self._packer = Packer()
        self._ids = itertools.count(1)
        self._gang_ids = itertools.count(_FIRST_GANG_ID, MOST_RANKS)

    def submit(self, request: Request, options: RequestOptions) -> RequestFuture:
        pending = self._prepare(request, options)
        try:
            self._io.start(pending)
        except BaseException:
            self._io.withdraw(pending.id)
            raise
        return pending.future

    def submit_gang(self, ranks: Sequence[Request], options: RequestOptions) -> RequestFuture:
        """`ranks` differ only in their callbacks."""
        self._io.check_open()
        gang = Gang(self._io, self._gang_ids, ranks, self._packer.pack(ranks[0]), options)
        gang.start()
        return gang.future

    def run(self, request: Request, options: RequestOptions) -> Any:
        pending = self._prepare(request, options)
        try:
            if (answer := self._io.start_directly(pending)) is None:
                return pending.future.result()
        except BaseException:
            self._io.withdraw(pending.id)
            raise
        return pending.outcome(answer)

    def put(self, value: object) -> Reference:
        io = self._io
        io.check_open()
        packed = self._packer.pack_value(value)
        shared = io.local and len(io.stored) < _MOST_SHARED_PUTS
        reference = Reference(Snapshot(packed, io.limits, io.pool, shared), packed, io, io.release)
        io.stored.add(reference.key)
        return reference

    def status(self) -> dict[str, Any]:
        self._io.check_open()
        id = next(self._ids)
        answer = RequestFuture(id, self._io)
        try:
            self._io.ask_status(id, answer)
            status: dict[str, Any] = answer.result()
        except BaseException:
            self._io.withdraw(id)
            raise
        return status

    def futures(self) -> list[RequestFuture]:
        return [pending.future for pending in list(self._io.pending.values())]

    def close(self, wait: bool) -> None:
        """Takes no more requests, and leaves the broker when the pending ones have ended."""
        self._io.close(wait)

    def _prepare(self, request: Request, options: RequestOptions) -> PendingRequest:
        self._io.check_open()
        return PendingRequest(self._io, next(self._ids), request, self._packer.pack(request), options)
