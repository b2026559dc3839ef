import threading

import numpy as np

from opscope.hooks.auditing.reference.process import Reference
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall, Results


def test_a_replay_that_never_ends_is_stopped_and_the_next_is_judged():
    values, reference = np.ones(3, np.float32), Reference()
    call = OpCall("numpy", "negative", "numpy.negative", ((TensorSlot(0, "numpy"),), {}), [values])
    try:
        with reference.limited_to(0.2):
            stuck = reference.judge(call, Results([-values]), lambda _: threading.Event().wait())
        assert (stuck.score, stuck.detail) == (None, "it ran for more than 0.2 s")
        assert reference.judge(call, Results([-values])).score == 0
    finally:
        reference.stop()
