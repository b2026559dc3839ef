"""What one rank put into a collective and took out of it, in the pieces that the ranks exchange."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from opscope.hooks.auditing.digests import Contribution, Digest, Piece, digest_of
from opscope.hooks.auditing.record_check import shapes_of
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.tensors.formats import limits_of

LINEAR = ("sum", "avg")
BETWEEN_TWO = ("send", "recv", "irecv")
_WIDTH = 1024
_MOST_KEPT = 1 << 20  # Of a reduction that cannot be judged from folds.

_Stretch = tuple[int, int, Array]
"""The position of a tensor, an offset into it, and the elements from there."""


def contribution_of(record: Record, verdict: int) -> Contribution | None:
    """None for a call that not all ranks of a known group make."""
    settings = record.kwargs
    if "ranks" not in settings or record.error or record.op in BETWEEN_TWO:
        return None
    ranks, own = tuple(settings["ranks"]), settings["group_rank"]
    written, *read = ([s.index for s in leaves(each) if isinstance(s, TensorSlot)] for each in record.args)
    given = [record.inputs[n] for n in (read[0] if read else written)]
    taken = [record.changed.get(record.repeats.get(n, n)) for n in written]
    inputs, outputs = _values(given), _values(taken)
    place = verdict, settings["group"], ranks, ranks[own]
    if inputs is None or outputs is None:
        return Contribution(*place, "", "", {}, [], (), ())
    reduction = settings.get("op", "")

    def digest(array: Array) -> Digest:
        folds = not reduction or (reduction in LINEAR and limits_of(array.dtype))
        return digest_of(array, _WIDTH if reduction else 1, 0 if folds else _MOST_KEPT)

    gave, got = _plan(record, ranks, own, inputs, outputs)
    return Contribution(
        *place,
        record.op,
        reduction,
        {slot: digest(array) for slot, array in enumerate(gave)},
        [Piece(slot, sources, at, offset, digest(array)) for slot, sources, (at, offset, array) in got],
        shapes_of(given),
        shapes_of(taken),
    )


def _plan(
    record: Record, ranks: tuple[int, ...], own: int, inputs: list[Array], outputs: list[Array]
) -> tuple[list[Array], list[tuple[int, tuple[int, ...], _Stretch]]]:
    """What the rank gave, by slot. Each stretch that it got, with the slot and the ranks that it is from."""
    settings, size = record.kwargs, len(ranks)
    root = settings.get("root_rank", 0)
    whole = [(position, 0, array) for position, array in enumerate(outputs)]
    match record.op:
        case "all_reduce" | "all_reduce_coalesced":
            return inputs, [(n, ranks, stretch) for n, stretch in enumerate(whole)]
        case "reduce":
            return inputs, [(n, ranks, stretch) for n, stretch in enumerate(whole) if own == root]
        case "broadcast":
            return inputs, [(n, (ranks[root],), stretch) for n, stretch in enumerate(whole)]
        case "all_gather" | "gather":
            return inputs, [(n // size, (ranks[n % size],), stretch) for n, stretch in enumerate(whole)]
        case "all_gather_coalesced":
            count = len(inputs)
            return inputs, [(n % count, (ranks[n // count],), stretch) for n, stretch in enumerate(whole)]
        case "all_gather_into_tensor":
            cut = enumerate(_cut(outputs, [1] * size))
            return inputs, [(n // size, (ranks[n % size],), stretch) for n, stretch in cut]
        case "scatter":
            return inputs, [(own, (ranks[root],), stretch) for stretch in whole]
        case "reduce_scatter" | "reduce_scatter_tensor":
            if record.op == "reduce_scatter_tensor":
                inputs = [array for _, _, array in _cut(inputs, [1] * size)]
            return inputs, [(n * size + own, ranks, stretch) for n, stretch in enumerate(whole)]
        case "all_to_all_single":
            inputs = [array for _, _, array in _cut(inputs, settings["input_split_sizes"] or [1] * size)]
            whole = _cut(outputs, settings["output_split_sizes"] or [1] * size)
    # What is left is an all-to-all.
    return inputs, [(own, (rank,), stretch) for rank, stretch in zip(ranks, whole, strict=False)]


def _cut(arrays: Sequence[Array], shares: Sequence[int]) -> list[_Stretch]:
    """Each array in as many stretches as there are `shares`, and in those proportions."""
    stretches = []
    for position, array in enumerate(arrays):
        flat = np.ascontiguousarray(array).reshape(-1)
        ends = [end * flat.size // (sum(shares) or 1) for end in itertools.accumulate(shares, initial=0)]
        stretches += [(position, start, flat[start:end]) for start, end in itertools.pairwise(ends)]
    return stretches


def _values(entries: Sequence[TensorEntry | None]) -> list[Array] | None:
    values = [value for entry in entries if entry and (value := entry.value) is not None]
    return values if len(values) == len(entries) else None
