import numpy as np
import pytest

from opscope.worker.explanation.wrong_elements import pattern_in

at = np.s_


@pytest.mark.parametrize(
    ("shape", "index", "text"),
    [
        ((4, 37), at[:, -3:], "the last 3 of each row (columns 34 to 36)"),
        ((4, 37), at[-1, -3:], "the last 3 elements"),
        ((37,), at[-3:], "the last 3 elements (34 to 36)"),
        ((4, 600), at[:, 256:], "everything from column 256 on"),
        ((3, 100), at[:, 16:], "everything from column 16 on"),
        ((9, 5), np.arange(45).reshape(9, 5) >= 32, "the last 13 elements"),
        ((2, 8, 5, 5), at[:, 3], "channel 3 (axis 1)"),
        ((2, 8, 5, 5), at[1, :, :, 0], "column 0, in slice 1 of axis 0"),
        ((64, 9), at[7::8], "row 7 of every 8"),
        ((64, 9), at[10:20], "rows 10 to 19"),
        ((9, 64), at[:, [3, 40]], "columns 3 and 40"),
        ((9, 64), at[2, 5], "one element, at [2, 5]"),
        ((9, 64), at[:], ""),
    ],
)
def test_an_orderly_region_is_named(shape, index, text):
    wrong = np.zeros(shape, bool)
    wrong[index] = True
    assert pattern_in(wrong) == text


@pytest.mark.parametrize("count", [2, 3, 5, 20, 200])
def test_elements_that_are_scattered_at_random_seldom_get_a_pattern(count):
    random = np.random.default_rng(0)
    masks = ((random.permutation(4 * 8 * 50) < count).reshape(4, 8, 50) for _ in range(200))
    assert sum(bool(pattern_in(mask)) for mask in masks) <= 10
