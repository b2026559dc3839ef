"""The part of an adapter that follows a training run cheaply, and can make one of its steps again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from opscope.hooks.frameworks.registry import Part
from opscope.hooks.ops.op import Site

Surround = Callable[[], AbstractContextManager[object]]
"""Entered around the ops of a replay, and around nothing that only prepares it."""


class NoReplay(Exception):
    """A step could not be made again to its end. The message says why."""


class Holder(NamedTuple):
    """The module that holds a parameter."""

    model: str
    path: str


class Norms(NamedTuple):
    """Of each parameter that an optimizer trains. A parameter that was not measured has -1."""

    holders: tuple[Holder, ...]
    gradients: list[float]
    weights: list[float] | None
    """Only in some steps."""


class Entry(NamedTuple):
    """Where a NaN or Inf came into a step, if no op of the step made it."""

    op: str
    step: int
    site: Site
    message: str
    repeat: Callable[[Surround], bool] | None = None
    """Makes the call again on copies, and says whether just the same elements went wrong."""


class Step(ABC):
    """A step whose backward passes have run, and whose update has not. It is valid only until then."""

    number: int
    site: Site
    """Of the backward pass that first showed `nonfinite`, or else of the last."""
    loss: float | None
    """The sum over its backward passes. None if an earlier optimizer's step has accounted for them."""
    gradient_norm: float
    """Of all the gradients, before any clipping, and without a gradient scaler's factor."""
    norms: Norms
    nonfinite: str
    """What holds a NaN or Inf, as a clause. Empty if nothing does."""
    scale: float | None
    """A gradient scaler's."""
    overflowed: bool
    """Whether only the gradients are not finite, and a scaler is about to skip the step for that."""
    compiled: bool
    """Whether the run has called compiled code."""
    sharded: bool
    """Whether this rank holds only a part of the gradients."""

    @abstractmethod
    def replay(self, surround: Surround, *, eager: bool = False) -> bool:
        """Runs the passes again, or only the first that is `nonfinite`, and leaves the run as it was.

        Says whether a loss or a gradient was not finite. Raises `NoReplay`.
        """

    @abstractmethod
    def spoiled(self) -> Entry | None:
        """The write that has put a NaN or Inf into a weight or a gradient, outside the passes."""

    @abstractmethod
    def given(self) -> Entry | None:
        """The first call of the faulty pass that was handed a NaN."""

    @abstractmethod
    def save(self, stem: Path, init: str | None) -> tuple[list[Path], str]:
        """Writes what shows the faulty pass again. Gives the files, and what they lack, if anything."""


class Listener(Protocol):
    def step(self, step: Step) -> None:
        """What it raises reaches the program, in place of the update."""

    def spoiled(self, entry: Entry) -> None:
        """The run has ended with a NaN or Inf in its weights."""

    def unseen(self, what: str, advice: str) -> None: ...


class Training(Part, ABC):
    module = "training"

    @abstractmethod
    def follow(self, listener: Listener) -> AbstractContextManager[None]:
        """Tells `listener` of each step of this thread, and as the block ends of any that is unfinished."""
