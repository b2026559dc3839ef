"""A script with two faulty custom ops, which no other process could import."""

import torch

from opscope.hooks import wrap_primitive

BLOCK = 64


def one_block(x, scale):
    result = x * scale
    result[..., BLOCK:] = 0
    return result


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        result = 2 * ctx.saved_tensors[0] * gradient
        result[..., BLOCK // 4 :] *= 2
        return result


torch.manual_seed(0)
x = torch.randn(3, 100).to("toy")
wrap_primitive(one_block, "Scaled", reference=lambda x, scale: x * scale)(x, x[0].clone())
Square.apply(x.requires_grad_()).sum().backward()
