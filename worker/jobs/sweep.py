"""Sweeps one cell of the support matrix."""

from __future__ import annotations

import importlib
import time
import warnings
from functools import partial
from typing import Any

import numpy as np

from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.ops.call import OpCall
from opscope.worker.jobs.base import SENDING_SECONDS, Job
from opscope.worker.sweep.cell import FRAMEWORK
from opscope.worker.sweep.checker import Checker
from opscope.worker.sweep.runner import CellRunner


def run(job: Job) -> dict[str, Any]:
    """With the setting `announces`, it emits each call before making it, and shrinks no failure."""
    cell, announces = job.settings["cell"], job.settings["announces"]
    importlib.import_module(FRAMEWORK)  # Before the reference starts, which then imports it too.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        REFERENCE.warm_up()
        checker = Checker(
            job.local_device, job.settings["timeout"], partial(_announce, job) if announces else None
        )
        return {
            **CellRunner(cell, checker, shrinks=job.settings["shrinks"] and not announces).run(),
            "init": job.init,
        }


def _announce(job: Job, call: OpCall, on_device: bool) -> None:
    job.emit({"call": call, "on_device": on_device, "init": job.init})
    time.sleep(SENDING_SECONDS)
