"""Random signs that neighbours in memory may share.

A sum taken term by term rounds its partial sums, which are large where neighbouring terms have one sign, even
if the total cancels. Perturbing blocks of neighbours together shows that.
"""

from __future__ import annotations

import numpy as np

from opscope.hooks.ops.call import Array


def random_signs(count: int, block_length: int, generator: np.random.Generator) -> Array:
    signs: Array = generator.integers(0, 2, count // block_length + 1, dtype=np.int8) * 2 - 1
    return signs.repeat(block_length)[:count]
