import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from opscope.hooks import capture, wrap_primitive
from opscope.hooks.tensors.summary import BLOCK, COLUMNS, ROWS, compiled, weights

pytestmark = pytest.mark.numpy1

SIZES = [1, 272, 1000, BLOCK, BLOCK + 1, 13 * BLOCK + 5]


@pytest.fixture(autouse=True, params=["compiled", "numpy"])
def passes(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr("opscope.hooks.tensors.summary.compiled", lambda: None)
    else:
        assert compiled(), "hooks/tensors/one_pass.c was not built: install a C compiler, then opscope"


def summaries(*arrays):
    with capture() as trace:
        wrap_primitive(lambda *_: None, "look")(*arrays)
    return [entry.summary for entry in trace[0].inputs]


def normal(size):
    return np.random.default_rng(0).standard_normal(size)


def is_small(shape):
    return math.prod(shape) < 4 * BLOCK


def distance(a, b):
    return math.dist(*(summary.sketch for summary in summaries(a, b)))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", "i1", "i8", "?", ml_dtypes.bfloat16])
def test_a_summary_agrees_with_float64(size, dtype):
    array = (normal(size) * 20 + 30).clip(-99, 99).astype(dtype)
    exact = array.astype(np.float64)
    (summary,) = summaries(array)
    assert (summary.min, summary.max, summary.nan_count, summary.inf_count) == (
        exact.min(),
        exact.max(),
        0,
        0,
    )
    assert_allclose([summary.mean, summary.norm], [exact.mean(), np.linalg.norm(exact)], rtol=1e-5)


@pytest.mark.parametrize("size", SIZES)
def test_the_sketch_is_the_projection_that_the_format_defines(size):
    array, index = normal(size).astype(np.float32), np.arange(size)
    block, row, column = weights()
    weight = block[index // BLOCK] * row[index // COLUMNS % ROWS, None] * column[index % COLUMNS]
    assert_allclose(summaries(array)[0].sketch, array @ weight, atol=1e-6 * math.sqrt(size))


@pytest.mark.parametrize("size", [5, 2 * BLOCK])
def test_nan_and_inf_are_counted_and_left_out(size):
    array = np.ones(size, np.float32)
    array[[0, 1, 2, -1]] = 3, np.inf, -np.inf, np.nan
    assert_allclose(summaries(array)[0][:6], [1, 3, (size - 1) / (size - 3), math.sqrt(size + 5), 1, 2])


@pytest.mark.parametrize("array", [np.empty((0, 3)), np.float32([np.nan, np.inf])])
def test_with_no_finite_element_there_are_no_statistics(array):
    assert_allclose(summaries(array)[0][:4], [np.nan, np.nan, np.nan, 0])


@pytest.mark.parametrize("scale", [np.float32(3e38), np.float32(1e-30), np.float32(1e-44), 1e300, 1e-300])
def test_squares_neither_overflow_nor_vanish(scale):
    (summary,) = summaries(np.full(16, -scale))
    assert_allclose([summary.mean, summary.norm], [-float(scale), 4 * float(scale)], rtol=1e-12)


def test_a_complex_number_counts_as_its_two_parts():
    assert summaries(np.array([3 - 4j]))[0][:4] == (-4, 3, -0.5, 5)


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 400, 300), (500, 2, 300)])
def test_layout_does_not_change_a_summary(shape):
    array = normal(shape).astype(np.float32)
    spaced = np.repeat(array, 2, axis=-1)[..., ::2]
    (alone,) = summaries(array)
    for summary in summaries(np.asfortranarray(array), spaced):
        assert_allclose([*summary[:6], *summary.sketch], [*alone[:6], *alone.sketch], rtol=1e-10)


@settings(max_examples=150)
@given(st.data())
def test_any_view_has_the_summary_of_its_copy(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 40, 300]), max_size=9).filter(is_small))
    dtype = data.draw(
        st.sampled_from(["f2", "f4", "f8", "c8", "u1", "i2", "i4", "u8", "?", ml_dtypes.bfloat16])
    )
    array = np.array(np.abs(normal(shape)) * 20).astype(dtype)
    steps = [slice(None, None, data.draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape]
    view = array[(*steps, ...)].transpose(data.draw(st.permutations(range(len(shape)))))
    view = np.broadcast_to(view, (data.draw(st.integers(1, 2)), *view.shape))
    summary, expected = summaries(view, view.copy())
    assert_allclose(summary[:6], expected[:6], rtol=1e-5)
    assert_allclose(summary.sketch, expected.sketch, atol=1e-5 * expected.norm)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16])
def test_every_16_bit_float_is_read_as_its_value(dtype):
    rows = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    with np.errstate(invalid="ignore"):
        exact = rows.astype(np.float64)
    assert_allclose(
        [each[:6] for each in summaries(*rows)], [each[:6] for each in summaries(*exact)], rtol=1e-6
    )


def test_one_block_of_huge_or_tiny_values_spoils_no_other():
    array = np.repeat(np.float32([1e-30, 1, 3e38, 0, np.nan]), BLOCK)
    exact = array[: 4 * BLOCK].astype(np.float64)
    assert_allclose(
        summaries(array)[0][:6], [0, 3e38, exact.mean(), np.linalg.norm(exact), BLOCK, 0], rtol=1e-6
    )


def test_arrays_with_the_same_bytes_keep_their_own_summaries():
    array = normal((300, 300))
    plain, transposed, as_integers = summaries(array, array.T, array.view(np.int64))
    assert transposed == summaries(array.T.copy())[0] != plain != as_integers


@pytest.mark.parametrize("shape", [(4, 8), (64, 768), (1000, 256)])
@pytest.mark.parametrize(
    "change",
    [
        np.flipud,
        np.fliplr,
        lambda a: a * 1.05,
        lambda a: a[[1, 0, *range(2, len(a))]],
        lambda a: np.roll(a, 1),
    ],
)
def test_the_distance_between_sketches_estimates_that_between_tensors(shape, change):
    array = normal(shape)
    assert 1 / 3 < distance(array, change(array)) / np.linalg.norm(array - change(array)) < 3


def test_even_a_swap_within_one_column_of_the_sketch_shows():
    array = normal((ROWS, COLUMNS)).astype(np.float32)
    swapped = [array[[row, *range(1, row), 0, *range(row + 1, ROWS)]] for row in range(1, ROWS)]
    original, *others = summaries(array, *swapped)
    assert min(math.dist(original.sketch, other.sketch) for other in others) > 1e-4 * original.norm
