"""What the recorder needs from a framework: to be told of its calls, and to read its tensors.

Numbering, module paths, source lines, steps, filters, summaries and sinks are the recorder's business.
An interceptor routes each op to `Recorder.call`, each module call to `Recorder.call_module` and each
optimizer step to `Recorder.step`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from opscope.hooks.frameworks.registry import Part
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.tensors.layout import Layout

if TYPE_CHECKING:
    from opscope.hooks.recording.backward import Backward
    from opscope.hooks.recording.recorder import Recorder
    from opscope.hooks.recording.tensor_reader import Read


@dataclass(frozen=True, slots=True)
class Op:
    """What is the same for every call of a function. Make it once, and keep it."""

    name: str
    function: str
    """The qualified name by which another process finds the function."""
    framework: str | None
    """None for a callable that takes after its tensors."""
    kind: str = "builtin"
    """As `Record.kind`. A `builtin` call that makes and changes no tensor leaves no record."""
    writes: Callable[[tuple[Any, ...], dict[str, Any]], Iterable[Any]] | None = None
    """Given a call's args and kwargs, the tensors that it changes. A `custom` op's are found by looking."""
    reference: Callable[..., Any] | None = None
    may_write: bool = False
    """Whether to look for changes to its inputs, as for a `custom` op."""
    shows_inside: bool = False
    """Whether the ops that it calls are recorded as well."""
    views: bool = False
    """Whether an output in an input's memory is that memory untouched, so that one reading serves both."""


class Interceptor(Part, ABC):
    module = "interceptor"

    framework: str
    tensor_types: tuple[type, ...]
    folders: tuple[str, ...]
    """Where the framework's source is. A record's `file` is the innermost frame outside these."""

    @abstractmethod
    def describe(self, tensor: Any) -> TensorEntry:
        """A new entry with the tensor's shape, strides, dtype, device and `requires_grad`."""

    @abstractmethod
    def host_array(self, tensor: Any) -> NDArray[Any] | None:
        """The tensor's elements, aliased if that is cheaper. None if it has none that can be read."""

    def describe_fast(self, tensor: Any) -> tuple[TensorEntry, Layout | None, int]:
        """Its entry and, if its elements simply lie in its device's memory, their layout and address.

        Only a speed-up.
        """
        return self.describe(tensor), None, 0

    def speed_up(self, read: Read, in_one_pass: Callable[[int, bytes], bytes | None]) -> Read:
        """A quicker `read`, for a capture that keeps only summaries. It may hand any tensor on to `read`."""
        return read

    def kind_of(self, tensor: Any) -> str:
        """What sort of tensor this is, such as `sparse`, for the note that `host_array` can't read it."""
        return type(tensor).__name__

    def memory(self, tensor: Any) -> Any:
        """An object that all views of the tensor's memory have in common, and that lives as long as it."""
        return tensor

    def attach(self, recorder: Recorder) -> AbstractContextManager[object]:
        """Entered for the whole capture, so it must cost nothing per op: the place to watch optimizers."""
        return nullcontext()

    def intercept(self, recorder: Recorder) -> AbstractContextManager[object]:
        """Entered while records are wanted, and left while paused and in steps that are filtered out."""
        return nullcontext()

    def unseen(self) -> AbstractContextManager[object]:
        """Inside it, this thread's ops bypass the interception, which would only pass them by."""
        return nullcontext()

    def works_for(self, recorder: Recorder) -> bool:
        """Whether this thread is the framework's own, running a backward pass of `recorder`'s thread."""
        return False

    def constant(self, value: Any) -> Constant | None:
        """`value` as a constant, if it is one of the framework's dtypes, devices or the like."""
        return None

    def precision(self, inputs: list[Any]) -> Mapping[str, Any]:
        """The settings that lower the precision of an op on `inputs` now. See `Record.precision`."""
        return {}

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        """Each module inside `module` with its dotted path, once per path. Nothing for other objects."""
        return ()

    def before_call(self, inputs: list[Any], may_write: bool) -> Any:
        """What `watch_backward` must know of the inputs as they are now. None if no gradient can flow.

        Tensors of other frameworks are among `inputs`, and among the `outputs` of `watch_backward`.
        """
        return None

    def watch_backward(self, before: Any, outputs: list[Any], backward: Backward) -> bool:
        """Has the call's gradients reported to `backward`, and says whether any can come.

        Only the autograd graph may keep `backward` alive: its end tells the sink that no more will come.
        """
        return False

    def in_backward(self) -> bool:
        """Whether this thread is running a backward pass."""
        return False

    def is_control_flow(self, error: BaseException) -> bool:
        """Whether the framework raises `error` through an op to stop early, so that it is no failure."""
        return False

    def version(self, tensor: Any) -> int | None:
        """A count of the tensor's writes, used where hashing it would stall its device."""
        return None

    def summarize_on_device(self, tensor: Any, layout: Layout | None) -> Callable[[], bytes | None] | None:
        """Starts summarising a tensor of an accelerator without waiting. None leaves it to `host_array`.

        The function waits for the packed summary, and gives None if the device has failed.
        """
        return None

    def copy_from_device(self, tensor: Any) -> Callable[[], NDArray[Any]] | None:
        """Starts copying a tensor of an accelerator without waiting. None leaves it to `host_array`.

        The function waits for the elements, flat and in memory order. It raises RuntimeError if the device
        has failed.
        """
        return None

    def versions(self) -> dict[str, str]:
        """The framework's version, and its driver's, for the trace's header."""
        return {}

    def rank(self) -> int | None:
        """This process's rank, if the framework has joined a distributed job."""
        return None
