"""The part of an adapter that second opinions need. A framework without it gets the first opinion only."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from opscope.hooks.frameworks.registry import Part
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.record import Record


class Tape(ABC):
    """The framework's own ops that one forward ran, as a function of its tensors that can be pickled."""

    narrow_dtypes: set[str]
    """The 16-bit floats that it made on its way."""
    engine: Literal["", "matmul", "conv", "rnn"]
    """As the trait, of any of its ops."""
    rounds: bool
    """Whether it quantises something that depends on an input with a gradient."""

    @abstractmethod
    def __call__(self, *tensors: Any) -> list[Any]:
        """Plays it on the CPU, in float64 if the tensors are."""


class Rerun(ABC):
    """Runs the forward of an op with a hand-written backward again: on its device, as it was called.

    Each run starts from the random state that the call had, and leaves the present one as it is.
    """

    roots: list[Any]
    """The function and its arguments other than tensors, through which it may change the program's state."""
    differentiable: list[int]
    """The positions of the inputs that require a gradient."""
    parameters: list[int]
    """Those of them that no op made."""

    @abstractmethod
    def traced(self, call: OpCall) -> tuple[list[Array], Tape | None]:
        """The outputs, and the tape if one could be made. Raises `NoReference` before it communicates."""

    @abstractmethod
    def outputs(self, call: OpCall) -> list[Array]: ...

    @abstractmethod
    def played(self, tape: Tape, call: OpCall) -> list[Array] | None:
        """What the tape gives on the device. None if it fails."""

    @abstractmethod
    def before_backward(self) -> None: ...

    @abstractmethod
    def backward_communicated(self) -> bool:
        """Whether a collective may have run since `before_backward`."""


@dataclass(frozen=True, slots=True)
class ShippedReference:
    function: Callable[..., Any]
    """It takes the op's arguments. It raises `NoReference` for those that it does not cover."""
    outputs: int | None = None
    """How many of the op's first outputs it gives, if the rest have no documented value."""


@dataclass(frozen=True, slots=True)
class Draw:
    """What a random op's results should follow."""

    law: str
    """A key of `auditing.opinions.laws.LAWS`."""
    parameters: tuple[Any, ...]
    """Numbers, or arrays that broadcast to the results."""


@dataclass(frozen=True, slots=True)
class Dropout:
    """A kept element becomes `input * scale + shift`, and another becomes `dropped`."""

    probability: float
    scale: float
    shift: float = 0.0
    dropped: float = 0.0
    shared_axes: int = 0
    """How many of the last axes share one draw, as a channel's pixels do."""


class Structure(enum.Enum):
    UPPER = "upper triangular"
    UNIT_LOWER = "lower triangular with a unit diagonal"
    BOUNDED = "at most 1 in size, as pivoting makes it"
    PERMUTATION = "a permutation"
    ORTHONORMAL = "orthonormal"
    UNIT_COLUMNS = "made of columns of length 1"
    DESCENDING = "in descending order and not negative"
    ASCENDING = "in ascending order"


@dataclass(frozen=True, slots=True)
class Factorization:
    """An equation between two products of batches of matrices, which holds for every right answer."""

    equation: str
    left: Sequence[Array]
    right: Sequence[Array]
    structures: Sequence[tuple[str, Array, Structure]] = ()
    """What is promised of single factors, each after its name."""
    grows: bool = False
    """Whether its factors can be much larger than their product, as without orthogonal transformations."""


class Opinions(Part, ABC):
    module: ClassVar[str] = "opinions"
    framework: ClassVar[str]
    containers: ClassVar[tuple[type, ...]]
    """The framework's classes whose attributes hold a program's state."""

    # In the program's process.

    @abstractmethod
    def random_state(self, record: Record) -> object:
        """That of every global generator that the record's op may draw from."""

    @abstractmethod
    def rerun(self, record: Record, live: Any, random_state: object) -> Rerun | None:
        """For a `LiveCall` that has just returned. None unless its backward is hand-written."""

    @abstractmethod
    def saved(self, value: Any) -> tuple[Callable[[], object], int] | None:
        """For a tensor or a generator: how to put its present contents back, and the bytes that takes."""

    @abstractmethod
    def shipped_reference(self, record: Record, live: Any) -> ShippedReference | None: ...

    @abstractmethod
    def draw(self, call: OpCall) -> Draw | None:
        """For an op with the trait `random`. None if its law is not known."""

    @abstractmethod
    def dropout(self, call: OpCall) -> Dropout | None:
        """None unless the call is a dropout that draws a mask."""

    # In the reference process.

    @abstractmethod
    def formulation(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its fused kernels replaced by their definitions."""

    @abstractmethod
    def has_true_gradient(self, call: OpCall) -> bool:
        """False for a built-in op whose gradient is documented not to be its forward's derivative."""

    @abstractmethod
    def factorization(self, call: OpCall, got: Results) -> Factorization | None:
        """For a forward call in float64. None unless it factors a matrix."""
