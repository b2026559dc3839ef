import numpy as np
import pytest
from ml_dtypes import bfloat16

from opscope.hooks.tensors import formats

pytestmark = pytest.mark.numpy1


def test_only_dtypes_that_round_have_limits():
    assert (formats.limits_of("int32"), formats.eps_of("bool")) == (None, 0)
    assert formats.eps_of("bfloat16") == formats.BFLOAT16_EPS
    assert formats.eps_of(np.dtype("complex64")) == formats.FLOAT32_EPS


def test_subnormals_must_be_kept_only_where_the_range_is_narrow():
    assert formats.limits_of("float16").smallest_kept == 2.0**-24
    assert formats.limits_of("float32").smallest_kept == 2.0**-126


def test_a_setting_lowers_its_own_engine_only():
    settings = {"tf32_conv": True, "tf32_matmul": False}
    assert [formats.lowered_eps(settings, each) for each in ("conv", "matmul", "")] == [2.0**-9, 0, 0]


def test_a_mask_is_still_one_after_rounding_to_bfloat16():
    assert formats.is_mask(float(bfloat16(-10_000)))
    assert not formats.is_mask(-9000)
    assert formats.is_lowest(-65504, "float16")
    assert not formats.is_lowest(-65504, "float32")


@pytest.mark.parametrize("terms", [10, 1000, 100_000])
def test_the_error_of_a_sum_term_by_term_is_of_the_stated_scale(terms):
    values = np.random.default_rng(terms).random((terms, 16), np.float32)
    errors = values.cumsum(0)[-1] / values.sum(0, np.float64) - 1
    assert 0.05 < np.std(errors) / formats.sum_error(terms, formats.FLOAT32_EPS) < 1
