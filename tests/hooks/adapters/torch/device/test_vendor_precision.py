"""Each vendor's rules, on stand-ins for the switches of its back end."""

from types import SimpleNamespace as Fields

import pytest
import torch

from opscope.hooks.adapters.torch.device import vendor_precision
from opscope.hooks.tensors.formats import as_settings

DEFAULT_TF32 = {"tf32_conv", "tf32_rnn"}


@pytest.mark.parametrize(
    ("card", "override", "expected"),
    [
        (Fields(major=8), None, DEFAULT_TF32),
        (Fields(major=7), None, set()),
        (Fields(major=9), "0", set()),
        (Fields(gcnArchName="gfx942:sramecc+"), None, DEFAULT_TF32),
        (Fields(gcnArchName="gfx1100"), None, set()),
        (Fields(gcnArchName="gfx90a:xnack-"), None, {"bf16_float16_backward"}),
    ],
)
def test_only_a_card_that_has_tf32_is_allowed_it(monkeypatch, card, override, expected):
    monkeypatch.setattr(vendor_precision, "_properties", lambda index: card)
    monkeypatch.setattr(torch.version, "hip", "6.4" if hasattr(card, "gcnArchName") else None)
    if override:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert set(as_settings(vendor_precision.cuda(0))) == expected


@pytest.mark.parametrize(
    ("chip", "cube_math_type", "matmul", "conv"),
    [
        ("Ascend910B3", None, "", "hf32"),
        ("Ascend910_9382", None, "", "hf32"),
        ("Ascend910B3", 3, "hf32", "hf32"),
        ("Ascend910B3", 2, "fp16", "hf32"),
        ("Ascend910ProB", None, "fp16", "fp16"),
        ("Ascend310P3", None, "fp16", "fp16"),
    ],
)
def test_an_npus_defaults_depend_on_its_chip(monkeypatch, chip, cube_math_type, matmul, conv):
    back_end = Fields(
        get_device_name=lambda index: chip,
        matmul=Fields(allow_hf32=False, cube_math_type=cube_math_type),
        conv=Fields(allow_hf32=True),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda kind: back_end)
    monkeypatch.setattr(vendor_precision, "_is_before_910b", vendor_precision._is_before_910b.__wrapped__)
    formats = vendor_precision.npu(0)
    assert (formats["matmul"], formats["conv"]) == (matmul, conv)
