"""Replays that err as a correct kernel may, from which the judge learns how much to allow."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np

from opscope.hooks.adapters.mindspore.tensors import ADAPTER as TENSORS
from opscope.hooks.ops.call import OpCall, Results


def run_with_noise(run: Callable[[OpCall], Results], call: OpCall, size: float) -> Results:
    """Scales the op's results, or what it saves for its backward, by 1 ± `size`."""
    # Seeded by the judge's jitter, so that the same call always gets the same verdict.
    generator = np.random.default_rng([zlib.crc32(array.tobytes()) for array in call.inputs])

    def noisy(array: Any) -> Any:
        if array is None or array.dtype.kind not in "fc":
            return array
        return np.asarray(array * generator.choice((1 - size, 1 + size), array.shape), array.dtype)

    def unpack(saved: Any) -> Any:
        return TENSORS.from_numpy(noisy(TENSORS.to_numpy(saved)))

    if not call.backward:
        results = run(call)
        return replace(results, outputs=[noisy(output) for output in results.outputs])
    with ms.saved_tensors_hooks(ms.ops.stop_gradient, unpack):
        return run(call)
