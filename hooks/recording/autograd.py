"""What the recorder needs from a framework's autograd. As it is, the class is that of one with none."""

from __future__ import annotations

from typing import Any

from opscope.hooks.recording.backward import Backward


class Autograd:
    control_flow: tuple[type[BaseException], ...] = ()
    """What the framework raises through an op to end a recomputation early. It is no failure of the op."""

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
