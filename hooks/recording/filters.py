"""Which records a capture keeps."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

PHASES = ("forward", "backward")
LEVELS = ("op", "module")


@dataclass(frozen=True, slots=True)
class Filters:
    """None keeps everything. `Filters.of(**filters.as_dict())` gives the same filters in another process."""

    ops: tuple[str, ...] | None = None
    modules: tuple[str, ...] | None = None
    phases: tuple[str, ...] | None = None
    level: str = "op"
    steps: tuple[int, ...] | None = None
    ranks: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        *,
        ops: str | Iterable[str] | None = None,
        modules: str | Iterable[str] | None = None,
        phases: str | Iterable[str] | None = None,
        level: str = "op",
        steps: int | Iterable[int] | None = None,
        ranks: int | Iterable[int] | None = None,
    ) -> Filters:
        """Checks filters as a user gives them. Raises ValueError for one that makes no sense."""
        if level not in LEVELS:
            raise ValueError(f"level must be 'op' or 'module', not {level!r}")
        chosen = _words("phases", phases)
        for phase in chosen or ():
            if phase not in PHASES:
                raise ValueError(f"a phase is 'forward' or 'backward', not {phase!r}")
        return cls(
            _words("ops", ops),
            _words("modules", modules),
            chosen,
            level,
            _numbers("steps", steps),
            _numbers("ranks", ranks),
        )

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def keeps_call(self, op: str, module: str) -> bool:
        """A module pattern keeps the modules that it matches and everything inside them."""
        if self.ops is not None and not any(fnmatchcase(op, pattern) for pattern in self.ops):
            return False
        return self.modules is None or any(
            fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*") for pattern in self.modules
        )

    def keeps_phase(self, phase: str) -> bool:
        return self.phases is None or phase in self.phases

    def keeps_step(self, step: int) -> bool:
        return self.steps is None or step in self.steps

    def keeps_rank(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


def _words(name: str, given: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    words = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(word, str) for word in words):
        raise ValueError(f"{name} must be a string or a list of strings, not {given!r}")
    return words


def _numbers(name: str, given: int | Iterable[int] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        numbers = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise ValueError(f"{name} must be a whole number or a list of them, not {given!r}") from None
    if any(number < 0 for number in numbers):
        raise ValueError(f"{name} count from 0, so {min(numbers)} is none of them")
    return numbers
