"""The judge on single NumPy calls, with no framework and no process."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.judge import judge
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall, Results

pytestmark = pytest.mark.numpy1


def judged(function, inputs, got, reference=None, tolerance=None, **kwargs):
    slots = tuple(TensorSlot(n, "numpy") for n in range(len(inputs)))
    got = np.asarray(got)
    name = function.rpartition(".")[2]
    call = OpCall("numpy", name, function, (slots, kwargs), list(inputs), output_dtypes=[got.dtype.name])
    return judge(call, Results([got]), reference, [tolerance])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def product(a, b, factor=1.0):
    return (a.astype(np.float64) @ b.astype(np.float64) * factor).astype(a.dtype)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float32, 1.0001), (np.float16, 1.002), (bfloat16, 1.008)])
def test_a_scale_is_found_and_correct_rounding_is_not(dtype, factor):
    a, b = normal(50, 200, dtype=dtype), normal(200, 60, dtype=dtype)
    assert judged("numpy.matmul", [a, b], product(a, b)).score < 1
    fault = judged("numpy.matmul", [a, b], product(a, b, factor)).fault
    assert fault.kind == "wrong"
    assert "too large on average" in fault.message
    assert abs(fault.worst.got - fault.worst.expected) > fault.evidence.allowance[fault.worst.index]


def test_a_sum_that_cancels_is_allowed_the_error_of_its_terms():
    terms = normal(5000) * 100
    terms -= terms.mean()
    got = terms.cumsum()[-1]
    assert abs(got / terms.sum(dtype=np.float64) - 1) > 1e-3
    assert judged("numpy.sum", [terms], got).fault is None
    assert judged("numpy.sum", [terms], got + np.float32(1)).fault.kind == "wrong"


def test_a_mask_in_a_row_excuses_no_error_beside_it():
    a, mask = normal(8, 40), np.where(normal(8, 8) > 0, 0, -1e9).astype(np.float32)
    got = (a @ a.T * np.float32(1.01)) + mask
    assert judged("mine.scores", [a, mask], got, lambda a, mask: a @ a.T + mask).fault.kind == "wrong"


def test_one_wrong_element_is_pointed_at_in_any_layout():
    x = normal(30, 40, 50).transpose(2, 0, 1)
    got = np.exp(x)
    got[7, 8, 9] *= 1.001
    assert judged("numpy.exp", [x], got).fault.worst.index == (7, 8, 9)


def test_integers_are_exact_beyond_float64s_digits():
    x = np.array([2**60, 5])
    assert judged("numpy.add", [x, x], x + x).score == 0
    assert judged("numpy.add", [x, x], x + x + [1, 0]).fault.worst.index == (0,)


def test_any_of_equal_maxima_is_right():
    x = np.array([[1, 3, 3], [2, 0, 2]], np.float32)
    assert judged("numpy.argmax", [x], [2, 2], axis=1).fault is None
    assert judged("numpy.argmax", [x], [2, 1], axis=1).fault.worst.index == (1,)
    assert judged("numpy.argsort", [x], [[0, 2, 1], [1, 2, 0]]).fault is None
    assert judged("numpy.argsort", [x], [[0, 1, 1], [1, 0, 2]]).fault.kind == "wrong"


def test_a_nan_is_a_fault_only_where_the_replay_has_none():
    x = np.array([-1, 4], np.float32)
    right = judged("numpy.sqrt", [x], np.float32([np.nan, 2]))
    assert (right.fault, right.nonfinite.worst.index) == (None, (0,))
    assert judged("numpy.sqrt", [x], np.float32([np.nan, np.nan])).fault.kind == "nonfinite"
    assert judged("numpy.sqrt", [x], np.float32([0, 2])).fault.kind == "wrong"


def test_an_overflow_is_the_origin_of_an_inf_and_must_have_the_right_sign():
    x = np.array([300, 2], np.float16)
    assert judged("numpy.square", [x], np.float16([np.inf, 4])).nonfinite.worst.expected == 90_000
    assert judged("numpy.square", [x], np.float16([-np.inf, 4])).fault


def test_an_8_bit_float_may_saturate_which_is_lossy():
    x = np.array([1000, 1], np.float32)
    judgement = judged("mine.quantise", [x], x.clip(max=448).astype(float8_e4m3fn), lambda x: x)
    assert (judgement.fault, judgement.precision_loss.kind) == (None, "lossy")


def test_a_wrong_shape_is_a_finding():
    assert "shape [3], not [4]" in judged("numpy.exp", [normal(4)], normal(3)).fault.message


def test_a_stated_tolerance_replaces_the_allowance():
    x = normal(100)
    got = np.exp(x) * np.float32(1.001)
    got[0] = 0
    assert judged("numpy.exp", [x], got, tolerance=Tolerance(0.01, share=0.01)).fault is None
    assert judged("numpy.exp", [x], got, tolerance=Tolerance(0.01)).fault.worst.index == (0,)
    assert judged("numpy.exp", [x], np.exp(x), tolerance=Tolerance(1e-12)).fault


@pytest.mark.parametrize(
    ("function", "reference", "reason"),
    [
        ("numpy.random.permutation", None, "random"),
        ("mine.kernel", None, "custom op with no reference"),
        ("mine.kernel", lambda x: x.missing, "the reference failed"),
    ],
)
def test_what_cannot_be_judged_has_no_score_and_says_why(function, reference, reason):
    judgement = judged(function, [normal(4)], normal(4), reference)
    assert (judgement.score, judgement.reason) == (None, reason)


def test_a_sum_term_by_term_is_allowed_the_rounding_of_its_partial_sums():
    runs = np.repeat(np.float32([1, -1, 2, -2]), 3000)[:, None] * (1.5 + normal(12_000, 64) / 100)
    assert judged("numpy.sum", [runs], runs.cumsum(0)[-1], axis=0).fault is None
