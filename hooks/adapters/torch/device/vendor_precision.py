"""What each vendor's devices may round float32 to, by the switches of its PyTorch back end."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import torch

from opscope.hooks.adapters.torch.device.precision import requested_formats
from opscope.hooks.tensors.formats import FLOAT16_BACKWARD

_AMD_WITH_TF32 = ("gfx942", "gfx950")
_MI200 = "gfx90a"
_BEFORE_910B = re.compile(r"Ascend(310(?!B)|910(A|B|Pro[AB]|PremiumA)?$)")  # A bare `910B` is a 910A's bin.
_KEEP_DTYPE, _ALLOW_LOWER, _USE_FP16, _USE_HF32 = range(4)  # As `torch_npu.npu.CubeMathType`.


def cuda(index: int) -> dict[str, str]:
    """PyTorch's TF32 switches are on in every build, whether or not the card obeys them."""
    card = _properties(index)
    if torch.version.hip is None:
        has_tf32 = card is not None and card.major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return requested_formats("cuda") if has_tf32 else {}
    architecture = card.gcnArchName if card else ""
    if architecture.startswith(_MI200):
        return {FLOAT16_BACKWARD: "bf16"}
    return requested_formats("cuda") if architecture.startswith(_AMD_WITH_TF32) else {}


def _properties(index: int) -> Any:
    """None where the tensors are fake, and no card has been started."""
    return torch.cuda.get_device_properties(index) if torch.cuda.is_initialized() else None


def npu(index: int) -> dict[str, str]:
    back_end = torch.get_device_module("npu")
    if not hasattr(back_end, "conv"):  # Another back end has taken the name.
        return {}
    is_old = _is_before_910b(index)
    matmul = _cube_format(back_end.matmul, is_old)
    return {"matmul": matmul, "conv": _cube_format(back_end.conv, is_old), "rnn": matmul}


@functools.cache
def _is_before_910b(index: int) -> bool:
    return bool(_BEFORE_910B.match(torch.get_device_module("npu").get_device_name(index)))


def _cube_format(switches: Any, is_old: bool) -> str:
    """Before the 910B, the cube unit has neither float32 nor HF32."""
    chosen = getattr(switches, "cube_math_type", None)
    chosen = getattr(chosen, "value", chosen)
    if chosen is None:
        chosen = _ALLOW_LOWER if is_old or switches.allow_hf32 else _KEEP_DTYPE
    return {_ALLOW_LOWER: "fp16" if is_old else "hf32", _USE_FP16: "fp16", _USE_HF32: "hf32"}.get(chosen, "")


def mlu(index: int) -> dict[str, str]:
    backends: Any = torch.backends
    if not hasattr(backends, "cnnl"):  # Another back end has taken the name.
        return {}
    conv = "tf32" if backends.cnnl.allow_tf32 else ""
    return {"matmul": "tf32" if backends.mlu.matmul.allow_tf32 else "", "conv": conv, "rnn": conv}


def xpu(index: int) -> dict[str, str]:
    """oneDNN's switch is off by default, and came with PyTorch 2.7."""
    if not getattr(torch.backends.mkldnn, "allow_tf32", False):
        return {}
    return {"matmul": "tf32", "conv": "tf32"}
