"""The ways in which a request can fail. Each message says what happened, to what, and what to do next."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from opscope.client.report.report import Report
    from opscope.hooks.trace.trace import Trace

# The exit statuses of the `opscope` command.
CLEAN = 0
FINDINGS = 1
USER_AT_FAULT = 2
CLUSTER_AT_FAULT = 3

_PEER_LOST = re.compile(
    r"Dist(Network|Store)Error|Connection (closed|reset) by|remote process exited|gloo.*Broken pipe"
)


def lost_a_peer(error: str) -> bool:
    """Whether a rank's error only says that another has gone. It may well come before the other's own."""
    return bool(_PEER_LOST.search(error))


class UsageError(Exception):
    """The command line is at fault. The message says what to change."""


class OpscopeError(Exception):
    """The base of every error that a request can end with."""

    exit_status: ClassVar[int] = CLUSTER_AT_FAULT
    """What the `opscope` command exits with: 2 if the user's input or code is at fault, else 3."""
    trace: Trace | None = None
    """From `capture`: the records that had arrived."""
    report: Report | None = None
    """From `audit`: the findings that had arrived."""
    rank: int | None = None
    """Under `nproc`: the first rank to fail."""

    def __str__(self) -> str:
        return self._describe() if self.rank is None else f"rank {self.rank} failed first: {self._describe()}"

    def _describe(self) -> str:
        return super().__str__()


class RemoteError(OpscopeError):
    """The request raised on the worker, which carries on.

    `type` is the name of the exception's class, `message` its text and `traceback` the worker's traceback.
    """

    exit_status = USER_AT_FAULT

    def __init__(self, type: str, message: str, traceback: str = "") -> None:
        super().__init__(type, message, traceback)
        self.type = type
        self.message = message
        self.traceback = traceback

    def _describe(self) -> str:
        summary = f"{self.type}: {self.message}" if self.message else self.type
        has_frames = '  File "' in self.traceback
        return f"{summary}\n\nOn the worker:\n{self.traceback.rstrip()}" if has_frames else summary


class WorkerCrashed(OpscopeError):
    """The worker died, or its host was lost, while it ran the request.

    `signal` is the name of the signal that killed it, `exit_code` its status if it exited instead, and
    `traceback` its last Python stack, where there is one.
    """

    def __init__(
        self, message: str, signal: str | None = None, exit_code: int | None = None, traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.signal = signal
        self.exit_code = exit_code
        self.traceback = traceback

    def _describe(self) -> str:
        return f"{self.message}\n\n{self.traceback.rstrip()}" if self.traceback else self.message


class DeadlineExceeded(OpscopeError):
    """The request ran past its `timeout`, or its client stopped reading, and it was stopped."""


class RankStopped(OpscopeError):
    """Another rank of the gang failed. The gang's own error is that of the other rank."""


class NoSuchDevice(OpscopeError):
    """No registered device matches the selector. The message lists the devices that there are."""

    exit_status = USER_AT_FAULT


class Overloaded(OpscopeError):
    """The broker's queue is full. The request never ran, and may be sent again later."""


class BrokerLost(OpscopeError):
    """The broker cannot be reached, or went away before the request ended."""


class Refused(OpscopeError):
    """Trying again cannot help: a limit, an address, a key, an option or an init file is at fault."""

    exit_status = USER_AT_FAULT
