import numpy as np
import pytest

from opscope.hooks import capture, wrap_primitive
from opscope.hooks.ops.input_names import with_names

NAMES = ("input", "other", "bias", "attn_mask", "tensors[1]", "", "indices")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("the gradient of input 2 is", "the gradient of the bias is"),
        ("where input 0 is 2 and input 1 is 0", "where the input is 2 and the other operand is 0"),
        ("input 3, input 4, input 6", "argument attn_mask, argument tensors[1], argument indices"),
        ("Its input 2, float32[8], differs", "The bias, float32[8], differs"),
        ("input 5, input 20, output 2", "input 5, input 20, output 2"),
        ("After it, input 2 of linear.0.forward differs", "After it, input 2 of linear.0.forward differs"),
    ],
)
def test_a_position_becomes_a_name_where_the_op_has_one(text, named):
    assert with_names(text, NAMES) == named


def test_a_wrapped_kernel_names_its_inputs_by_its_signature():
    def kernel(x, eps, scales, *rest, shift):
        return x + shift

    x = np.ones(2)
    with capture() as trace:
        wrap_primitive(kernel)(x, 0.1, {"a": x}, x, shift=x)
    assert trace[0].input_names == ("x", "scales['a']", "", "shift")
