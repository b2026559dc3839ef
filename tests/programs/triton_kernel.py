"""A Triton kernel that writes its result through a pointer, and can be made to skip the last elements."""

import torch
import triton
import triton.language as tl

from opscope.hooks import wrap_primitive


@triton.jit
def doubling(source, target, count, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


def step(tail, device):
    def double(x, out):
        doubling[(triton.cdiv(len(x), 128),)](x, out, len(x) - tail, 128)

    def plainly(x, out):
        out.copy_(2 * x)

    out = torch.zeros(1000, device=device)
    wrap_primitive(double, "Double", reference=plainly)(torch.arange(1000.0, device=device), out)
    return out.sum()
