import pytest
import torch
import torch.nn.functional as F

from opscope.client import audit
from opscope.hooks import capture

X = torch.ones(2, 2)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, gradient):
        x, gain = ctx.saved_tensors
        return gradient * gain, 2 * gradient * x


class ScaleWithoutContext(Scale):
    @staticmethod
    def forward(x, gain):
        return x * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: F.linear(X, X, X), "input weight bias"),
        (lambda: F.linear(bias=X, input=X, weight=X), "bias input weight"),
        (lambda: F.layer_norm(X, (2, 2), None, X), "input bias"),
        (lambda: F.scaled_dot_product_attention(X, X, X, X), "query key value attn_mask"),
        (lambda: F.max_pool1d(X, 2), "input"),
        (lambda: torch.ops.aten.addmm.default(X, X, X), "input mat1 mat2"),
        (lambda: torch.cat([X, X]), "tensors[0] tensors[1]"),
        (lambda: torch.where(X > 0, X, X), "condition input other"),
        (lambda: X.where(X > 0, X), "input condition other"),
        (lambda: X / X, "input other"),
        (lambda: X[X > 0], "input index"),
        (lambda: X.to(torch.float16), "input"),
        (lambda: Scale.apply(X, X), "x gain"),
        (lambda: ScaleWithoutContext.apply(X, X), "x gain"),
    ],
)
def test_an_ops_inputs_are_named_by_its_schema_or_its_signature(call, names):
    with capture() as trace:
        call()
    assert trace[-1].input_names == tuple(names.split())


def test_a_wrong_gradient_is_reported_under_its_arguments_name():
    gain = torch.linspace(1, 2, 8, requires_grad=True)
    with audit() as report:
        Scale.apply(torch.linspace(1, 3, 8), gain).sum().backward()
    assert "the gradient of the gain is outside its allowance" in str(report)
    assert "input 1" not in str(report)
