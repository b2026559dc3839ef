"""The inputs that a worker makes for a case."""

import math

import numpy as np
import pytest

from opscope.hooks.tensors.guards import view_of
from opscope.worker.cases.case import BadCase, TensorSpec
from opscope.worker.cases.values import make_storage, seed_of

pytestmark = pytest.mark.numpy1


def values(dtype, *data_range, size=4000):
    return make_storage(TensorSpec((size,), dtype, (1,), 0, size, *data_range), np.random.default_rng(0))


def test_a_names_seed_is_the_same_in_every_process_and_version():
    assert seed_of("add") == 0x7E9E5AC3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn"])
def test_floats_are_uniform_from_minus_two_to_two(dtype):
    drawn = values(dtype)
    assert drawn.dtype.name == dtype
    quartiles = np.quantile(drawn.astype(float), [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([-2, -1, 0, 1, 2], abs=0.1)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("int8", {-2, -1, 0, 1, 2}), ("uint64", {0, 1, 2}), ("bool", {False, True})]
)
def test_integers_cover_the_part_of_the_range_that_their_dtype_has(dtype, expected):
    assert set(values(dtype).tolist()) == expected


def test_complex_numbers_have_both_parts():
    drawn = values("complex64")
    assert drawn.real.std() == pytest.approx(drawn.imag.std(), rel=0.1)
    assert drawn.imag.max() > 1.9


def test_an_open_range_reaches_every_magnitude():
    exponents = np.log10(np.abs(values("float32", -math.inf, math.inf)))
    assert np.histogram(exponents, 7, (-35, 35))[0].min() > 300


def test_a_range_of_one_value_fills_the_tensor():
    assert np.isnan(values("float16", math.nan, math.nan)).all()
    assert (values("float32", 0.1, 0.1) == np.float32(0.1)).all()
    assert (values("int64", 2**62 + 1, 2**62 + 1) == 2**62 + 1).all()


def test_values_that_must_appear_do_so_inside_a_strided_view():
    spec = TensorSpec((2, 2), "float32", (100, 7), 5, 1000, 1, 2, (math.nan, -math.inf, -0.0, 9, 1, 2))
    view = view_of(make_storage(spec, np.random.default_rng(0)), spec.shape, spec.strides, spec.offset)
    assert sorted(map(str, view.ravel().tolist())) == ["-0.0", "-inf", "9.0", "nan"]


def test_an_integer_tensor_gets_only_the_wanted_values_that_it_can_hold():
    assert set(values("uint8", 0, 1, (math.nan, -1, 300, 0.5, 7)).tolist()) == {0, 1, 7}


def test_a_range_that_the_dtype_lacks_is_an_error():
    with pytest.raises(BadCase, match="input_data_ranges: no uint8 lies from -5 to -1"):
        values("uint8", -5, -1)


def test_a_tensor_too_large_for_the_host_is_refused_before_it_is_made():
    with pytest.raises(BadCase, match="too many for the free memory"):
        values("float32", size=10**14)
