"""An init file: the device of toy.py, with more kernels whose faults no tidy sample shows."""

import os
import runpy
import signal
import time
from pathlib import Path

import torch

toy = runpy.run_path(str(Path(__file__).with_name("toy.py")))
install, aten = toy["install"], torch.ops.aten


def ignores_strides(x):
    return torch.tanh(x if 0 in x.stride() else x.as_strided(x.shape, x.contiguous().stride()))


def forgets_the_carry(x, dim, **kwargs):
    if not x.ndim or x.shape[dim] <= 256:
        return torch.cumsum(x, dim, **kwargs)
    return torch.cat([block.cumsum(dim, **kwargs) for block in x.split(256, dim)], dim)


def ignores_the_offset(x):
    return torch.atan(x.as_strided(x.shape, x.stride(), 0))


def writes_whole_vectors(x, *, out):
    torch.asinh(x, out=out)
    end = out.storage_offset() + out.numel()
    if out.is_contiguous() and out.numel() % 8 and out.untyped_storage().nbytes() > end * out.itemsize:
        out.as_strided((1,), (1,), end).zero_()
    return out


def uses_its_input_as_scratch(x):
    result = torch.cos(x)
    if x.is_contiguous():
        x.copy_(result)
    return result


def without_the_maximum(x, dim, _):
    return x.exp() / x.exp().sum(dim, keepdim=True)


def crashes_when_long(x):
    if x.numel() > 100:
        os.kill(os.getpid(), signal.SIGSEGV)
    return torch.sinh(x)


install(aten.tanh.default, ignores_strides)
install(aten.cumsum.default, forgets_the_carry)
install(aten.atan.default, ignores_the_offset)
install(aten.asinh.out, writes_whole_vectors)
install(aten.asinh_.default, lambda x: x.asinh_())
install(aten.cos.default, uses_its_input_as_scratch)
install(aten._softmax.default, without_the_maximum)
install(aten.relu.default, lambda x: torch.where(x > 0, x, 0))
install(aten.round.default, lambda x: torch.where(x.abs() < 100, (x + 0.5).floor(), x.round()))
install(aten.neg_.default, lambda x: x.abs_())
install(aten.sqrt.default, lambda x: x.double().sqrt())
install(aten.rand_like.default, lambda x, **options: torch.rand_like(x, **options) ** 1.5)
install(aten.sinh.default, crashes_when_long)
install(aten.cosh.default, lambda x: time.sleep(600))
