"""The audit's sink, with what a rank of a job adds: collectives, distributed tensors and replicas."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from opscope.hooks.auditing.gaps import BY_ITS_OPS, COLLECTIVE
from opscope.hooks.auditing.ranks import shards
from opscope.hooks.auditing.ranks.contributions import BETWEEN_TWO, contribution_of
from opscope.hooks.auditing.ranks.snapshots import Snapshots
from opscope.hooks.auditing.record_check import Forward
from opscope.hooks.auditing.sink import AuditSink
from opscope.hooks.auditing.tracking.nonfinite import Taint
from opscope.hooks.ops.record import BACKWARD, FORWARD, Record, TensorEntry
from opscope.hooks.ops.traits import Traits
from opscope.hooks.recording.sink import LiveCall, ModelCall


class RankSink(AuditSink):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rank_listener = self
        self.snapshots = Snapshots(self._log.snapshot)
        self._sharded: dict[int | None, shards.ShardedCall | None] = {}
        self._redistributions: list[shards.Redistribution] = []  # By the op that is running.
        self._latest_collective = -1  # The id of its record, unless a redistribution accounts for it.
        self._communicating: set[int | None] = set()  # Autograd functions whose forward did.
        self._saved_instead: Record | None = None

    def model_called(self, call: ModelCall) -> None:
        self.snapshots.model_called(call)

    def redistributed(self, before: TensorEntry, after: TensorEntry) -> None:
        self._redistributions.append(shards.Redistribution(before, after))
        self._latest_collective = -1

    def updating(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        self.snapshots.updating(gradients)

    def before(self, record: Record) -> None:
        if record.phase == FORWARD and record.kind != "collective":
            self._redistributions.clear()
        super().before(record)

    def release(self, forward_id: int) -> None:
        self._sharded.pop(forward_id, None)
        self._communicating.discard(forward_id)
        super().release(forward_id)

    def add(self, record: Record, call: LiveCall | None) -> None:
        if record.kind == "collective":
            self._add_collective(record)
            return
        moves, self._redistributions = self._redistributions, []
        communicated = self._latest_collective > record.id
        if self._only_connects(record, communicated):
            record = replace(record, caveat=BY_ITS_OPS)
        elif record.forward_id in self._sharded:
            record = shards.plain_backward(record, self._sharded[record.forward_id], moves, communicated)
        elif call and shards.is_sharded(record):
            record, self._saved_instead, sharded = shards.plain_forward(record, moves, communicated)
            if record.differentiable:
                self._sharded[record.id] = sharded
        super().add(record, call)

    def _forward_of(self, record: Record, live: LiveCall) -> Forward:
        saved, self._saved_instead = self._saved_instead, None
        if saved is None or saved is record:
            return super()._forward_of(record, live)
        super()._forward_of(saved, live)
        return super()._forward_of(replace(record, differentiable=False), live)

    def _only_connects(self, record: Record, communicated: bool) -> bool:
        """Whether it is a pass of an autograd function that joins the ranks' computations.

        Such a function's result does not follow from one rank's inputs, nor its gradient from its forward.
        """
        if not (record.kind == "custom" and record.function.endswith(".apply")) or record.error:
            return False
        if record.function.startswith(f"{record.framework}.distributed."):
            return True
        if record.phase == BACKWARD:
            return communicated or record.forward_id in self._communicating
        if communicated and record.differentiable:
            self._communicating.add(record.id)
        inputs = {(entry.content_id, entry.shape) for entry in record.inputs if entry.content_id}
        is_identity = all((entry.content_id, entry.shape) in inputs for entry in record.outputs)
        return communicated or (is_identity and self.snapshots.is_one_of_several)

    def _add_collective(self, record: Record) -> None:
        """It is judged when the ranks' outcomes are merged."""
        self._latest_collective = record.id
        if record.phase != FORWARD or (BACKWARD if record.recomputed else FORWARD) not in self._phases:
            return
        if contribution := contribution_of(record, self._log.verdicts):
            self._log.contribution(contribution)
        verdict = self._log.verdict(record, None, COLLECTIVE)
        # It is the origin of no NaN or Inf, and one that it only sends away has not been made harmless.
        if any(entry.nan_count or entry.inf_count for entry in record.outputs):
            self._nonfinite.follow(record, Traits(skip=COLLECTIVE), Taint(), verdict, lambda: None)
        self.snapshots.splits_forward |= bool(record.module_type) and not record.recomputed
        self.snapshots.passes_on |= record.op in BETWEEN_TWO
        self.devices.update(entry.device for entry in record.inputs)
        self._log.flush(record)
