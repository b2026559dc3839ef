"""Each class of op has one bound, which passes a correct kernel and finds a small fault."""

import numpy as np
import pytest
import torch

from opscope.hooks.auditing.accuracy.allowance import FALSE_ALARM_RATE, REPLAYS, multiplier

BF16 = torch.bfloat16
F = "torch.nn.functional"


def in_the_largest(factor):
    return lambda values: torch.where(values.abs() == values.abs().max(), values * factor, values)


def test_the_multiplier_keeps_normal_errors_within_the_false_alarm_rate():
    for elements in (1, 1000, 10**8):
        chance = elements * torch.special.erfc(
            torch.tensor(multiplier(elements) / 2**0.5, dtype=torch.float64)
        )
        assert FALSE_ALARM_RATE / 20 < chance < FALSE_ALARM_RATE
        assert multiplier(elements, REPLAYS) > multiplier(elements)


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1.05), (torch.float32, 1.0001)], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes", "args"),
    [
        ("torch.dot", [(10,), (10,)], ()),
        ("torch.expm1", [()], ()),
        ("torch.select_scatter", [(5, 5), (5,)], (0, 1)),
        ("torch.softmax", [(5,)], (0,)),
        ("torch.prod", [(12,)], ()),
        (f"{F}.glu", [(4, 6)], ()),
        (f"{F}.mse_loss", [(), ()], ()),
        (f"{F}.interpolate", [(1, 2, 40)], (90,)),
    ],
)
def test_a_fault_in_the_largest_element_is_found(judged, function, shapes, args, dtype, factor):
    tensors = [(torch.rand(shape) * 12 - 4).to(dtype) for shape in shapes]
    assert judged(function, tensors, *args).score <= 1
    assert judged(function, tensors, *args, change=in_the_largest(factor)).fault.kind == "wrong"


@pytest.mark.parametrize(
    ("function", "shapes", "args"),
    [("torch.select_scatter", [(5, 5), (5,)], (0, 1)), (f"{F}.interpolate", [(1, 2, 9)], (20,))],
)
def test_a_move_may_not_be_one_ulp_off(judged, function, shapes, args):
    tensors = [torch.rand(shape) for shape in shapes]
    assert judged(function, tensors, *args, change=in_the_largest(1 + 2.0**-23)).fault.kind == "wrong"


def test_a_sum_may_round_its_parts_but_not_its_running_total(judged):
    def in_tiles(length):
        def kernel(a, b):
            total = torch.zeros((), dtype=a.dtype)
            for left, right in zip(a.split(length, 1), b.split(length), strict=True):
                total = (total + left.float() @ right.float()).to(a.dtype)
            return total

        return kernel

    for dtype in (BF16, torch.float16):
        tensors = [torch.randn(32, 512).to(dtype), torch.randn(512, 32).to(dtype)]
        assert judged("torch.mm", tensors, kernel=in_tiles(128)).score <= 1
        assert "more error throughout" in judged("torch.mm", tensors, kernel=in_tiles(16)).fault.message


def test_16_bit_parts_of_a_sum_may_be_much_larger_than_its_total(judged):
    terms = (torch.tensor([1.0, -1.0]).repeat_interleave(1024)[:, None] + torch.randn(2048, 16) / 8).to(BF16)
    in_halves = judged("torch.sum", [terms], 0, kernel=lambda x, _: x[:1024].sum(0) + x[1024:].sum(0))
    assert in_halves.score <= 1
    assert judged("torch.sum", [terms], 0, change=lambda sums: sums + 64).fault.kind == "wrong"


def test_an_ill_conditioned_composite_is_allowed_the_error_that_the_plain_kernel_shows(judged):
    x = torch.tensor([0.99, 0.97, -0.98, 0.5]).to(BF16)
    gradient = torch.ones(4, dtype=BF16)
    assert judged("torch.asin", [x], gradient=gradient).score <= 1
    assert judged("torch.asin", [x], gradient=gradient, change=in_the_largest(1.3)).fault.kind == "wrong"


def test_the_gradient_of_a_largest_magnitude_has_a_sensitivity(judged):
    x, gradient = torch.randn(5, 5, 5).to(BF16) * 5, torch.randn(5, 5, 5).to(BF16)
    assert judged("torch.renorm", [x], np.inf, 2, 0.5, gradient=gradient).score <= 1


def test_a_quotient_may_be_rounded_before_it_is_truncated(judged):
    tensors = [torch.tensor([3.734375], dtype=BF16), torch.tensor([0.2490234375], dtype=BF16)]
    assert judged("torch.div", tensors, rounding_mode="trunc").score <= 1


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_the_norm_of_tiny_values_may_underflow_and_that_of_small_ones_may_not(judged, dtype):
    x = torch.randn(300).to(dtype)
    norm = "torch.linalg.vector_norm"
    assert judged(norm, [x * 1e-24]).score <= 1
    assert judged(norm, [x * 1e-24], gradient=torch.ones((), dtype=dtype)).score <= 1
    assert judged(norm, [x * 1e-15], change=torch.zeros_like).fault.kind == "wrong"


def test_another_formula_is_found_in_the_interval_where_it_differs(judged):
    x = torch.randn(4096).half()
    by_steps = judged(f"{F}.gelu", [x], kernel=lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)))
    by_tanh = judged(f"{F}.gelu", [x], kernel=lambda x: torch.nn.functional.gelu(x, approximate="tanh"))
    assert by_steps.score <= 1
    assert "for inputs from -" in by_tanh.fault.message


@pytest.mark.parametrize(
    ("function", "result", "is_wrong"),
    [("nn.functional.gelu", torch.nan, False), ("nn.functional.gelu", 0, True), ("exp", torch.nan, True)],
)
def test_only_a_formula_of_several_steps_may_give_nan_for_inf(judged, function, result, is_wrong):
    judgement = judged(f"torch.{function}", [torch.tensor([torch.inf])], kernel=lambda x: x.fill_(result))
    assert (judgement.fault is not None) == is_wrong
