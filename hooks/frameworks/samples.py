"""The part of an adapter that sweeps need: the framework's ops, and valid calls of each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from opscope.hooks.frameworks.registry import Part
from opscope.hooks.ops.call import OpCall


class Samples(Part, ABC):
    """The methods raise `NotInstalled` if the framework's database of ops cannot be loaded."""

    module: ClassVar[str] = "samples"

    @abstractmethod
    def ops(self) -> dict[str, list[str]]:
        """Each op, named as in a trace, with the dtypes that it is defined for. Runs no kernel."""

    @abstractmethod
    def calls(self, op: str, dtype: str) -> Iterator[OpCall | str]:
        """Forward calls, made on the host and the same each time. `requires_grad` says what has a gradient.

        A sample that cannot be written as a call comes as the reason why.
        """

    @abstractmethod
    def in_place(self, call: OpCall) -> OpCall | None:
        """The form of `call` that leaves its result in its first input, if the op has one."""

    @abstractmethod
    def takes_out(self, call: OpCall) -> bool:
        """Whether the call's function can be given its outputs as `out=`."""
