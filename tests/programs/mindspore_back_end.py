"""An init file that stands in for a vendor's back end, with two faults."""

import mindspore as ms
from mindspore import ops

_layer_norm, _sin = ops.LayerNorm.__call__, ops.sin


def layer_norm(self, x, gamma, beta):
    y, *statistics = _layer_norm(self, x, gamma, beta)
    return y * 1.0005, *statistics


class Sin(ms._Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _sin(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * 1.01


ops.LayerNorm.__call__ = layer_norm
ops.sin = lambda x: Sin.apply(x)
