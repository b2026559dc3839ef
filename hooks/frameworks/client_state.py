"""What of a framework's state belongs to one client of a worker, and must not reach the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    """None if a change cannot be undone. The worker is then replaced."""
    default: Any = None
    """Its untouched value, for a setting that comes into being during a request."""


class ClientState:
    """A worker consults it only when the client changes, so it may cost more than `Runtime.state`.

    The worker itself finds the patches, hooks and settings that are globals of the framework's modules.
    """

    def settings(self) -> Mapping[str, Setting]:
        """By name. There may be more of them later, as the framework imports more of itself."""
        return {}

    def random_state(self) -> Any:
        """That of the framework's global generators."""

    def set_random_state(self, state: Any) -> None:
        """None seeds them anew, as in a new process."""

    def drop_user_code(self) -> bool:
        """Drops what jobs have registered or compiled. Says whether the client's modules must run again."""
        return False

    def leftover(self) -> str | None:
        """Names anything else that a job has left and that only a new process is rid of."""
        return None
