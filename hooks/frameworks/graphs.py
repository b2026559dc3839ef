"""What an audit needs from a graph compiler. An adapter whose framework has none implements none of this.

A *region* is a graph that was compiled and is called as a whole. The interceptor records each call of one as
an op of the kind `compiled`, with a `RegionCall` as its function. A *subgraph* is some of a region's nodes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.op import Site


class Node(NamedTuple):
    """One op of a graph."""

    op: str
    site: Site
    kind: Hashable
    """Equal for nodes that compile alike. None for one that is not worth compiling alone, such as a view."""


class GraphReplay(ABC):
    """Runs a graph in float64. It is pickled to the reference process."""

    has_user_code: bool

    @abstractmethod
    def run(self, call: OpCall, seed: int = 0) -> Results:
        """With a seed, each node errs as a correct kernel may. Its negative gives the opposite errors."""

    @abstractmethod
    def run_as_stored(self, call: OpCall) -> Results:
        """With each node's results rounded to their own dtypes, so that they overflow and tie as those do."""


class Execution(NamedTuple):
    """One pass of compiled code, ready to be judged."""

    call: OpCall
    got: Results
    replay: GraphReplay
    mismatch: str = ""
    """How the results differ from eager execution's in more than values: in dtype, or in what they alias."""
    doubt: str = ""
    """Why results may differ from the replay's and be right, as a reason for leaving them unchecked."""
    kernels: Sequence[str] = ()
    """The names of the kernels that were generated for it."""


class Stale(NamedTuple):
    """Where a graph that was traced for an earlier call is no longer what the program says."""

    node: Node
    message: str
    remedy: str


class Variant(NamedTuple):
    """Another way to compile a graph."""

    name: str
    """For a stage its name. For a remedy, what the user would write."""
    how: Any
    """The adapter's own."""


class Subgraph(ABC):
    """A graph with the values of its inputs. Compiling one leaves the program's own code and caches alone."""

    nodes: Sequence[Node]
    """In execution order."""

    @abstractmethod
    def cut(self, chosen: Sequence[int], apart: bool = False) -> Subgraph:
        """The chosen nodes, fed with what eager execution gives them. If `apart`, none feeds another."""

    @abstractmethod
    def node_of(self, is_output: bool, position: int) -> int:
        """The node that gives that output, or the first that takes that input."""

    @abstractmethod
    def run(self, backward: bool, variant: Variant | None = None) -> list[Execution]:
        """Compiles it afresh, as the user did or as `variant` says. Runs it forward, then backward too."""

    @abstractmethod
    def stages(self) -> Iterator[Variant]:
        """Ever longer parts of the compiler's pipeline. One that compiles nothing has no name.

        The last is the whole, and has no `how`. A back end whose stages are not known has no name either.
        """

    @abstractmethod
    def remedies(self, stage: str | None) -> Iterator[Variant]:
        """Settings that may avoid a fault of `stage`, the least drastic first."""

    @abstractmethod
    def uncompiled(self, sites: Sequence[Site]) -> Variant:
        """The variant that leaves the nodes at those lines to eager execution."""

    @abstractmethod
    def source(self, mismatch: bool) -> str:
        """For a repro: code that defines `op(inputs)`, which compiles the graph and calls it.

        For a `mismatch`, `op` gives instead whether the results are as in eager execution.
        """


class RegionCall(ABC):
    """One call of a region. Under an audit it first runs the graph eagerly, on copies, and has that recorded.

    Those records are the region's *eager twin*. They show the model's own faults, not the compiler's.
    """

    references: dict[str, Callable[..., Any]]
    """The audit adds those that it has for the twin's custom ops, each under its record's `function`."""
    cache_remedy: str
    """What avoids a fault that compiling afresh does not show."""

    @abstractmethod
    def execution(self, call: OpCall, got: Results) -> Execution:
        """Of the program's own pass. `got` has every input that changed. Raises `NoReference`."""

    @abstractmethod
    def staleness(self, call: OpCall) -> Stale | None:
        """Of the forward pass, as it ends. The check is costly, so most calls skip it and give None."""

    @abstractmethod
    def twin_backward(self, call: OpCall) -> None:
        """Runs the eager twin's backward pass from the same gradients."""

    @abstractmethod
    def subgraphs(self, call: OpCall) -> Iterator[Subgraph]:
        """The whole graph with the inputs of `call`: at its plainest, as traced, then with warm caches."""

    @property
    @abstractmethod
    def is_coarse(self) -> bool:
        """Whether a node works in 16 bits or fewer. Only for a call that has an `execution`."""

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """The same for all calls of the region."""
