import itertools

import ml_dtypes
import numpy as np
import pytest

from opscope.hooks.auditing.accuracy import errors
from opscope.hooks.auditing.accuracy.allowance import Allowance
from opscope.hooks.auditing.accuracy.pair import Pair

ALLOWANCES = [
    Allowance(2**-6, 1e-7, tail=1e-6, of_scale=0.5),
    Allowance(2**-6, 1e-7, neighbours=1e-2, of_scale=0.5, ceiling=0.2),
    Allowance(0, 0),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(1,), (3, 37), (2, 2500)], ids=str)
@pytest.mark.parametrize("special", [0.5, 0, 1e-6, -3e4, np.inf, np.nan])
def test_the_compiled_pass_gives_what_numpy_does(monkeypatch, dtype, shape, special):
    assert errors.compiled(), "highest_ratio.c was not built: install a C compiler, then opscope"
    expected = np.random.default_rng(0).normal(size=(*shape[:-1], shape[-1] + 3))[..., 3:]
    expected.flat[-1] = special
    right, wrong = expected.astype(dtype), expected.astype(dtype)
    wrong.flat[0] += 0.125
    pairs = [Pair("output", 0, got, expected, got.dtype) for got in (right, wrong, np.asfortranarray(right))]

    scale = np.random.default_rng(1).random(shape)

    def measured():
        with np.errstate(all="ignore"):
            return [
                errors.errors_of(pair, allowance, pair.rows(scale) if scaled else None)
                for pair, allowance, scaled in itertools.product(pairs, ALLOWANCES, (False, True))
            ]

    in_one_pass = measured()
    monkeypatch.setattr(errors, "compiled", lambda: None)
    np.testing.assert_allclose(in_one_pass, measured(), rtol=1e-12)
