"""MindSpore's process-wide state."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import mindspore as ms
from mindspore._c_expression import disable_multi_thread

from opscope.hooks.adapters.mindspore.precision import settings_in_force
from opscope.hooks.adapters.mindspore.version import IS_OLD, executor
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.vendors.registry import back_ends

_TARGETS = {"cpu": "CPU", **back_ends("mindspore")}


def target_of(device: str) -> str:
    """MindSpore's name for the kind of `device`."""
    kind = device.partition(":")[0]
    if kind not in _TARGETS:
        raise RuntimeError(
            f"MindSpore has no back end for this worker's {kind} device: "
            f"send the request to one of the kinds {', '.join(_TARGETS)}"
        )
    return _TARGETS[kind]


def device_of(target: str) -> str:
    """The local name of the device that MindSpore calls `target`, such as `Ascend:0`."""
    name, _, index = target.partition(":")
    kind = next((kind for kind, known in _TARGETS.items() if known == name), name.lower())
    return kind if kind == "cpu" else f"{kind}:{index or 0}"


class MindSporeRuntime(Runtime):
    def bind(self, device: str, threads: int) -> None:
        target = target_of(device)
        try:
            # Even if it is the default: after the first op, a script may only repeat what has been set.
            ms.set_device(target)
        except RuntimeError:
            # A worker on a thread shares a process in which MindSpore may have started already.
            if ms.get_context("device_target") != target:
                raise
        if target == "CPU":  # The threads that dispatch ops spin while they wait, on other workers' cores.
            disable_multi_thread()
        with contextlib.suppress(RuntimeError):  # It can be set only once.
            ms.device_context.cpu.op_tuning.threads_num(threads)

    def state(self) -> Any:
        return ms.context._get_mode(), executor.enable_grad(), executor.grad_flag()

    def restore(self, state: Any) -> None:
        mode, enable_grad, grad_flag = state
        if ms.context._get_mode() != mode:
            ms.set_context(mode=mode)
        executor.set_enable_grad(enable_grad)
        executor.set_grad_flag(grad_flag)

    def synchronize(self, device: str) -> None:
        executor.sync()

    def precision(self, inputs: list[Any]) -> Mapping[str, Any]:
        kinds = {
            device_of(tensor.device).partition(":")[0] for tensor in inputs if isinstance(tensor, ms.Tensor)
        }
        return settings_in_force(kinds - {"cpu"})

    def too_old(self) -> str:
        if not IS_OLD:
            return ""
        return f"MindSpore {ms.__version__} is older than 2.10, which opscope needs to see and check its ops"

    def versions(self) -> dict[str, str]:
        return {"mindspore": ms.__version__}


ADAPTER = MindSporeRuntime()
