"""What an audit leaves on its worker for the requests that explain its findings.

A custom op may be a closure, and a script may register kernels, so neither can be found again by a name.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any

from opscope.hooks.auditing.record_check import Forward
from opscope.hooks.auditing.results import Finding
from opscope.hooks.auditing.suspects import Suspect, Suspects
from opscope.hooks.ops.call import OpCall

_KEY = "suspects"


class KeptSuspects(Suspects):
    def __init__(self, audit: str) -> None:
        """`audit` is the client's name for the audit."""
        super().__init__()
        self._audit = audit
        self._main: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}  # A script's are cleared as it ends.

    def add(self, finding: Finding, call: OpCall, forward: Forward) -> Finding:
        self._main = vars(sys.modules["__main__"])
        self._globals = dict(self._main)
        return super().add(finding, call, forward)

    def leave_in(self, store: dict[str, Any]) -> None:
        for value in self._globals.values():
            if issubclass(type(value), io.IOBase):  # It would have been closed now, and a trial may crash.
                with contextlib.suppress(OSError, ValueError):
                    value.flush()
        store.pop(_KEY, None)
        if self:
            store[_KEY] = self

    @staticmethod
    @contextlib.contextmanager
    def taken(store: dict[str, Any], audit: str, finding: Finding) -> Iterator[Suspect | None]:
        """None if this process is not the one that ran the audit."""
        kept: KeptSuspects | None = store.get(_KEY)
        if kept is None or kept._audit != audit:
            yield None
            return
        cleared = {name: value for name, value in kept._globals.items() if name not in kept._main}
        kept._main.update(cleared)
        try:
            yield kept.pop(finding)
        finally:
            for name in cleared:
                kept._main.pop(name, None)
            if not kept:
                del store[_KEY]
