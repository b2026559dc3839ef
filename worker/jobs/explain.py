"""Explains one finding of an audit, a case table or a sweep."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.results import Explanation, Finding
from opscope.hooks.auditing.suspects import Suspect
from opscope.hooks.auditing.user_references import key_for
from opscope.hooks.ops.call import OpCall
from opscope.worker.explanation.explainer import Explainer
from opscope.worker.explanation.kept import KeptSuspects
from opscope.worker.explanation.origins import SweptOp, TableCase
from opscope.worker.explanation.subject import Subject, subject_of
from opscope.worker.explanation.trials import Trials
from opscope.worker.jobs.base import SENDING_SECONDS, Job
from opscope.worker.user_code.wire import named

_LARGEST_INTERIM = 1 << 20
"""Elements. A larger call is sent only at the end."""


def run(job: Job) -> Explanation:
    """Emits the label of each trial before it is made, and the `Explanation` each time that it grows."""
    finding: Finding = job.settings["finding"]
    assert finding.explanation
    with _subject(job, finding) as subject, warnings.catch_warnings(), np.errstate(all="ignore"):
        if subject is None:
            return replace(
                finding.explanation, notes=(*finding.explanation.notes, "Its tensors were not kept.")
            )
        warnings.simplefilter("ignore")
        REFERENCE.warm_up()
        events = _Events(job)
        explainer = Explainer(
            finding.explanation, Trials(subject, events.announce, job.settings["fatal"]), events.publish
        )
        explainer.run(job.settings["seconds"], job.settings["hang_seconds"])
        return explainer.explanation


@contextlib.contextmanager
def _subject(job: Job, finding: Finding) -> Iterator[Subject | None]:
    settings, device = job.settings, job.local_device
    call: OpCall | None = settings["call"]
    if "audit" in settings:
        with KeptSuspects.taken(job.kept, settings["audit"], finding) as kept:
            suspect = kept or (_found_by_name(job, call) if call else None)
            yield subject_of(suspect, device) if suspect else None
    elif "suspect" in settings:
        yield subject_of(settings["suspect"], device)
    elif call is None:
        yield None
    elif "case" in settings:
        yield TableCase(settings["case"], call, device)
    else:
        yield subject_of(Suspect(call), device, SweptOp)


def _found_by_name(job: Job, call: OpCall) -> Suspect:
    job.load()  # Importing the target registers its kernels. It is not called.
    references = job.settings["references"]
    key = key_for(call, references)
    return Suspect(call, named(call.function) if call.custom else None, references.get(key))


class _Events:
    def __init__(self, job: Job) -> None:
        self._job, self._label = job, ""

    def announce(self, label: str) -> None:
        if label != self._label:
            self._label = label
            self._job.emit(label)
            time.sleep(SENDING_SECONDS)

    def publish(self, explanation: Explanation) -> None:
        if sum(np.prod(shape) for shape in explanation.smallest_shapes) > _LARGEST_INTERIM:
            explanation = replace(explanation, smallest=None)
        self._job.emit(explanation)
