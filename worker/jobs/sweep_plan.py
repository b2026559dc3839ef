"""Says what a sweep can run on this worker."""

from __future__ import annotations

import importlib
from typing import Any

from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.caller import NotInstalled
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.frameworks.samples import Samples
from opscope.worker.jobs.base import Job
from opscope.worker.sweep.cell import FRAMEWORK


def run(job: Job) -> dict[str, Any]:
    """The software's `versions` and, if asked, the `ops` with their dtypes. Or else the `problem`."""
    try:
        importlib.import_module(FRAMEWORK)
        versions = adapter(FRAMEWORK, Runtime).versions()
        REFERENCE.warm_up()
        ops = adapter(FRAMEWORK, Samples).ops() if job.settings["lists_ops"] else {}
    except (ImportError, NotInstalled) as error:
        return {"problem": f"the worker cannot sweep: {error}. Run `pip install 'opscope[sweep]'` there"}
    return {"versions": versions, "ops": ops}
