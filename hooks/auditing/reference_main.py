"""The reference process: it sees no device and runs no init file, and judges the calls that it is sent."""

from __future__ import annotations

import contextlib
import functools
import pickle
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opscope.hooks.auditing.accuracy.deviations import Deviation
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.gaps import REFERENCE_LOST
from opscope.hooks.auditing.graph_judge import judge_graph
from opscope.hooks.auditing.heap import return_free_memory
from opscope.hooks.auditing.judgement import Judgement, Manner
from opscope.hooks.auditing.large.block_review import BlockReview
from opscope.hooks.auditing.reference.pipe import Channel
from opscope.hooks.auditing.reference.replay import Replay
from opscope.hooks.auditing.results import Evidence
from opscope.hooks.frameworks.graphs import GraphReplay
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference, Replayer
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits

_LARGEST_EVIDENCE = 256 << 20
_OUT_OF_MEMORY = re.compile(r"MemoryError|allocate memory|bad_alloc")  # Each allocator has its own words.
_LARGEST_CACHED = 1 << 20
_load_once = functools.lru_cache(maxsize=64)(pickle.loads)


def main(connection: str, memory: str, *frameworks: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its parent does.
    warnings.simplefilter("ignore")
    channel = Channel(int(connection), int(memory))
    for framework in frameworks:
        if channel.has_request():  # It imports what it needs, and may need none of these.
            break
        with contextlib.suppress(ImportError):  # Each call that needs it will say so.
            adapter(framework, Replayer)
    review = BlockReview()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = channel.take_request()
            if request is None:  # During an audit, this process is set to keep what it frees.
                return_free_memory()
                review = BlockReview()
            if isinstance(request, Replay):
                channel.answer(request.run())
            else:
                channel.answer(request and _judged(review, *request))


def _judged(
    review: BlockReview,
    call: OpCall,
    got: Results,
    function: bytes | None,
    tolerances: Sequence[Tolerance | None],
    traits: Traits | None,
    deviations: Sequence[Deviation],
    manner: Manner,
) -> Judgement:
    try:
        reference = _load(function) if function else None
        if isinstance(reference, GraphReplay):
            judgement = judge_graph(call, got, reference)
        else:
            judgement = review.judge(call, got, reference, tolerances, traits, deviations, manner)
    except NoReference as error:
        judgement = Judgement(reason=error.reason, detail=error.detail)
    except Exception as error:  # One op that cannot be judged must not end the audit.
        judgement = Judgement(reason=REFERENCE_FAILED, detail=f"{type(error).__name__}: {error}")
    if judgement.reason == REFERENCE_FAILED and _OUT_OF_MEMORY.search(judgement.detail):
        return replace(judgement, reason=REFERENCE_LOST)
    return judgement.with_evidence(_to_send)


def _load(pickled: bytes) -> Any:
    """A large pickle holds tensors, which the cache would keep."""
    return (_load_once if len(pickled) <= _LARGEST_CACHED else pickle.loads)(pickled)


def _to_send(evidence: Evidence) -> Evidence | None:
    call = evidence.call
    arrays = (*call.inputs, *(call.grad_outputs or ()), evidence.expected, evidence.allowance)
    if sum(array.nbytes for array in arrays if array is not None) > _LARGEST_EVIDENCE:
        return None
    return replace(evidence, call=replace(call, inputs=[], grad_outputs=None))  # The asker has those arrays.


if __name__ == "__main__":
    main(*sys.argv[1:])
