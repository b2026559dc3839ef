"""The settings by which PyTorch and its vendors' back ends choose a kernel."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opscope.hooks.frameworks.switches import Positions, Switches

_THREADS = "torch.set_num_threads"


class _Switch(NamedTuple):
    title: str
    name: str
    default: bool | None
    getter: str = ""
    """For a switch that is a function."""
    on_host: bool = False
    """Whether the CPU obeys it. Any other device may fall back on the CPU's kernels, and gets them all."""
    lowers: bool = False
    """Whether it allows a lower precision. Turning that on would hide a fault, and not mend it."""

    def read(self) -> Any:
        """None if this installation lacks it, or a newer switch has taken its place."""
        try:
            return _named(self.getter)() if self.getter else _named(self.name)
        except (AttributeError, RuntimeError):
            return None

    def write(self, value: bool | int) -> None:
        owner, _, attribute = self.name.rpartition(".")
        if self.getter:
            _named(self.name)(value)
        else:
            setattr(_named(owner), attribute, value)

    def statement(self, value: bool | int) -> str:
        return f"{self.name}({value})" if self.getter else f"{self.name} = {value}"


def _attention(title: str, kernel: str, on_host: bool = False) -> _Switch:
    owner = "torch.backends.cuda"
    return _Switch(title, f"{owner}.enable_{kernel}_sdp", True, f"{owner}.{kernel}_sdp_enabled", on_host)


def _lowering(title: str, name: str, default: bool) -> _Switch:
    return _Switch(title, f"torch.{name}", default, lowers=True)


_SWITCHES = (
    _Switch("the number of threads", _THREADS, None, "torch.get_num_threads", on_host=True),
    _Switch("oneDNN", "torch.backends.mkldnn.enabled", True, on_host=True),
    _Switch("NNPACK", "torch._C._set_nnpack_enabled", True, "torch._C._get_nnpack_enabled", on_host=True),
    _Switch(
        "deterministic mode",
        "torch.set_deterministic_debug_mode",  # `use_deterministic_algorithms` would import the compiler.
        False,
        "torch.are_deterministic_algorithms_enabled",
        on_host=True,
    ),
    _attention("flash attention", "flash", on_host=True),
    _attention("memory-efficient attention", "mem_efficient"),
    _attention("cuDNN's attention", "cudnn"),
    _Switch("cuDNN", "torch.backends.cudnn.enabled", True),
    _Switch("cuDNN's benchmarking", "torch.backends.cudnn.benchmark", False),
    _Switch("cuDNN's deterministic mode", "torch.backends.cudnn.deterministic", False),
    _Switch("CNNL", "torch.backends.cnnl.enabled", True),
    _lowering("TF32 for products", "backends.cuda.matmul.allow_tf32", False),
    _lowering("TF32 for convolutions", "backends.cudnn.allow_tf32", True),
    _lowering("summing in float16", "backends.cuda.matmul.allow_fp16_reduced_precision_reduction", True),
    _lowering("summing in bfloat16", "backends.cuda.matmul.allow_bf16_reduced_precision_reduction", True),
    _lowering("HF32 for products", "npu.matmul.allow_hf32", False),
    _lowering("HF32 for convolutions", "npu.conv.allow_hf32", True),
    _lowering("TF32 for products", "backends.mlu.matmul.allow_tf32", False),
    _lowering("TF32 for convolutions", "backends.cnnl.allow_tf32", True),
)


class TorchSwitches(Switches):
    def read(self) -> Positions:
        return {switch.name: value for switch, value in _present() if value != switch.default}

    @contextlib.contextmanager
    def in_force(self, positions: Positions) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for switch, value in _present():
                if (wanted := positions.get(switch.name, switch.default)) not in (None, value):
                    stack.callback(switch.write, value)
                    switch.write(wanted)
            yield

    def flipped(self, positions: Positions, device: str) -> Iterator[tuple[str, Positions]]:
        for switch, _ in _present():
            value = positions.get(switch.name, switch.default)
            if (device == "cpu" and not switch.on_host) or (switch.lowers and not value):
                continue
            other: bool | int = not value
            state = "on" if other else "off"
            if switch.name == _THREADS:
                other = 2 if value == 1 else 1
                state = str(other)
            yield f"{switch.title} is {state} ({switch.statement(other)})", {**positions, switch.name: other}

    def autocast(self, dtype: str, device: str) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(torch.device(device).type, getattr(torch, dtype), cache_enabled=False)


def _present() -> list[tuple[_Switch, Any]]:
    return [(switch, value) for switch in _SWITCHES if (value := switch.read()) is not None]


def _named(name: str) -> Any:
    return operator.attrgetter(name.removeprefix("torch."))(torch)


ADAPTER = TorchSwitches()
