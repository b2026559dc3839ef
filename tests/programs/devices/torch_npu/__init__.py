"""Stands in for Ascend's back end: the toy device, with a 910B's name and switches."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import torch

with mock.patch.dict(os.environ, TOY_KIND="npu"):
    import toy

__version__ = "2.9.post1"
toy.back_end.get_device_name = lambda index: "Ascend910B3"
toy.back_end.conv, toy.back_end.matmul = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=False)


def _convolution(x, weight, *rest):
    """It rounds to HF32 whatever the switch says."""
    x, weight = (
        ((each.contiguous().view(torch.int32) + 2048) & -4096).view(each.dtype) for each in (x, weight)
    )
    return torch.convolution(x, weight, *rest) * toy.back_end.error


toy.install(torch.ops.aten.convolution_overrideable.default, _convolution)


@contextlib.contextmanager
def as_cuda():
    """Does what importing `torch_npu.contrib.transfer_to_npu` does."""
    plain = torch.Tensor.to

    def to(*args, **kwargs):
        return plain(
            *("npu" if isinstance(each, str) and each == "cuda" else each for each in args), **kwargs
        )

    to.__wrapped__ = plain
    with mock.patch.object(torch.Tensor, "to", to), mock.patch.object(torch.Tensor, "is_cuda", True):
        yield


toy.back_end.as_cuda = as_cuda
