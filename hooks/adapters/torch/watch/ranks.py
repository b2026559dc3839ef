"""Lets the ranks of a job agree, and keeps a replay from starting a collective that they do not all start.

The ranks meet in the job's key-value store, where waiting can be given up. One atomic write decides each
meeting, so either every rank goes on or none does.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opscope.hooks.adapters.torch.capture.collective_call import Collective, gated
from opscope.hooks.adapters.torch.watch.contents import dense
from opscope.hooks.adapters.torch.watch.measures import Measure, norms_of
from opscope.hooks.frameworks.training import NoReplay

_DIST: Any = torch.distributed
_FIRST_SECONDS = 20.0  # The others may not be replaying at all.
_LATER_SECONDS = 300.0  # They are, and each says so when it ends.
_POLL_SECONDS = 0.002
_ALONE = "it communicates, and the other ranks did not replay it too"


class Peers:
    def __init__(self) -> None:
        self._store: Any = None
        self._watching: dict[str, bool] = {}

    def all_watch(self, mesh: Any) -> bool:
        """Whether every rank of `mesh` is inside a watch. The first call waits to learn that."""
        name = repr(mesh.mesh.flatten().tolist())
        if name not in self._watching:
            self._watching[name] = self._meet(f"watching/{name}", mesh.size(), _FIRST_SECONDS)
        return self._watching[name]

    @contextlib.contextmanager
    def gated(self, name: str, mesh: Any) -> Iterator[None]:
        """Inside it, a collective raises `NoReplay` unless its ranks all make it in a replay of this `name`.

        A model that is sharded over `mesh` could not go on from half a pass, so its ranks meet beforehand.
        """
        if not (_DIST.is_available() and _DIST.is_initialized()):
            yield
            return
        passed: Counter[str] = Counter()

        def gate(what: str, ranks: Sequence[int]) -> None:
            group, patience = repr(list(ranks)), _LATER_SECONDS if passed else _FIRST_SECONDS
            if not self._meet(
                f"{name}/{group}/{passed[group]}/{what}", len(ranks), patience, f"{name}/ended"
            ):
                raise NoReplay(_ALONE)
            passed[group] += 1

        def before_collective(call: Collective) -> None:
            op = call.name
            if op in ("send", "irecv"):
                raise NoReplay("it sends to another rank, or receives from one")
            # The parts of an all-to-all differ in size.
            sizes = [] if "all_to_all" in op else [tensor.numel() for tensor in tree_leaves(call.tensors)[:1]]
            gate(f"{op}{sizes}", _DIST.get_process_group_ranks(call.group))

        try:
            if mesh is not None:
                gate("start", mesh.mesh.flatten().tolist())
            with gated(before_collective):
                yield
        except BaseException:
            self._own_store().set(f"{name}/ended", "1")
            raise

    def _meet(self, key: str, size: int, patience: float, given_up: str = "never") -> bool:
        store, deadline = self._own_store(), time.monotonic() + patience
        arrived = store.add(f"{key}/arrived", 1)
        while arrived < size and time.monotonic() < deadline and not store.check([given_up]):
            time.sleep(_POLL_SECONDS)
            arrived = store.add(f"{key}/arrived", 0)
        return bool(store.compare_set(f"{key}/met", "", "yes" if arrived >= size else "no") == b"yes")

    def _own_store(self) -> Any:
        """The ranks' watches belong together if as many came before each."""
        if self._store is None:
            store = _DIST.distributed_c10d._get_default_store()
            number = store.add(f"opscope/watches/{_DIST.get_rank()}", 1)
            self._store = _DIST.PrefixStore(f"opscope/watch/{number}", store)
        return self._store


def across_mesh(
    mesh: Any, loss: Measure, parameters: Sequence[Any], with_weights: bool
) -> tuple[list[Measure], list[Measure], list[Measure]]:
    """The mean loss, and the whole norms of sharded parameters' gradients and weights, by one all-reduce.

    Every rank of `mesh` then has the same figures, and so takes the same decisions.
    """
    keys, device = [id(each) for each in parameters], dense(parameters[0]).device
    gradients = [dense(each)[:0] if each.grad is None else each.grad for each in parameters]
    tensors = [*gradients, *(parameters if with_weights else ())]
    measures = norms_of(range(len(tensors)), tensors)
    own = {key: norm for measure in measures for key, norm in zip(*measure, strict=True)}
    with torch._C._DisableAutocast():
        sums = torch.stack([*(own[key] for key in range(len(own))), loss.values[0].to(device)]).float()
    sums[:-1].square_()
    for axis in range(mesh.ndim):
        _DIST.all_reduce(sums, group=mesh.get_group(axis))
    copies = [mesh.size() / _shards(each) for each in parameters] * (1 + with_weights)
    sums /= torch.tensor([*copies, mesh.size()], device="cpu").to(device, non_blocking=True)
    norms = sums[:-1].sqrt().unbind()
    weights = [Measure(keys, norms[len(keys) :])] if with_weights else []
    return [Measure(loss.keys, [sums[-1]])], [Measure(keys, norms[: len(keys)])], weights


def _shards(tensor: Any) -> int:
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())
