"""The PyTorch settings that lower an op's precision."""

from __future__ import annotations

import functools
import platform
from collections.abc import Mapping
from typing import Any

import torch

from opscope.hooks.tensors.formats import ENGINES, as_settings
from opscope.hooks.vendors.registry import precision_reader

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def settings_in_force(inputs: list[Any]) -> Mapping[str, Any]:
    """Such as `{"autocast": "bfloat16", "tf32_conv": True}`, for the device of `inputs`."""
    device = None
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            device = tensor.device
    autocast = _autocast(device.type if device else "cpu") if _is_any_autocast_enabled() else None
    if device is not None:
        return _settings(autocast, *precision_reader(device.type, "torch")(device.index or 0).items())
    if not _CPU_FORMATS:
        return _settings(autocast)
    return _on_cpu(
        autocast, _requested("mkldnn", "matmul"), _requested("mkldnn", "conv"), _requested("mkldnn", "rnn")
    )


def requested_formats(back_end: str) -> dict[str, str]:
    """By engine, what PyTorch's own switches ask of `cuda` or `mkldnn`."""
    return {engine: _requested(back_end, engine) for engine in ENGINES}


def _autocast(kind: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _requested_before_2_9(back_end: str, engine: str) -> str:
    if engine != "matmul":
        return "tf32" if back_end == "cuda" and torch.backends.cudnn.allow_tf32 else ""
    if back_end == "cuda":
        return "tf32" if torch.backends.cuda.matmul.allow_tf32 else ""
    return "bf16" if torch.get_float32_matmul_precision() == "medium" else ""


_requested = getattr(torch._C, "_get_fp32_precision_getter", _requested_before_2_9)


def _cpu_formats() -> set[str]:
    """Those that oneDNN can lower float32 to on this CPU. Asked for any other, it keeps float32."""
    if not torch.backends.mkldnn.is_available():
        return set()
    if platform.machine() != "x86_64":
        return {"bf16"} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else set()
    units = {"bf16": torch.cpu._is_amx_tile_supported, "tf32": torch.cpu._is_amx_fp16_supported}
    return {format for format, is_there in units.items() if is_there()}


_CPU_FORMATS = _cpu_formats()


@functools.cache
def _on_cpu(autocast: torch.dtype | None, *requested: str) -> Mapping[str, Any]:
    return _settings(
        autocast, *(pair for pair in zip(ENGINES, requested, strict=True) if pair[1] in _CPU_FORMATS)
    )


@functools.cache
def _settings(autocast: torch.dtype | None, *formats: tuple[str, str]) -> Mapping[str, Any]:
    """Records share the result, so nobody may change it."""
    settings = as_settings(dict(formats))
    if autocast is not None:
        settings["autocast"] = str(autocast).removeprefix("torch.")
    return settings
