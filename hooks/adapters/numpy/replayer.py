"""Calling NumPy's functions again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.frameworks.replayer import RANDOM, NoReference, Replayer, named
from opscope.hooks.ops.arguments import Constant, fill, leaves
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.tensors.dtypes import numpy_dtype


class NumpyReplayer(Replayer):
    def resolve(self, call: OpCall) -> Callable[..., Any]:
        if call.function.startswith("numpy.random."):
            raise NoReference(RANDOM)
        function: Callable[..., Any] = named(call)
        return function

    def replay(self, function: Callable[..., Any], call: OpCall, *, wide: bool, noise: float = 0) -> Results:
        def resolve(constant: Constant) -> Any:
            if constant.kind != "dtype":
                return constant.name
            dtype = numpy_dtype(constant.name)
            return widened(np.empty(0, dtype)).dtype if wide else dtype

        args, kwargs = fill(call.template, call.inputs, resolve)
        returned = [
            leaf for leaf in leaves(function(*args, **kwargs)) if isinstance(leaf, np.ndarray | np.generic)
        ]
        changed = {position: call.inputs[position] for position in call.changes}
        return Results([np.asarray(leaf) for leaf in returned or changed.values()], changed)


ADAPTER = NumpyReplayer()
