"""Runs one case of a table. The result holds the fields of its `Result` that only a worker knows.

An exception of the function under test is left to end the request, as any job's does.
"""

from __future__ import annotations

from typing import Any

from opscope.hooks.frameworks.caller import NotInstalled
from opscope.worker.cases.case import BadCase
from opscope.worker.cases.golden import ReferenceLost
from opscope.worker.cases.runner import CaseRunner
from opscope.worker.jobs.base import Job


def run(job: Job) -> dict[str, Any]:
    try:
        fields = CaseRunner(job.settings["case"], job.settings["options"], job.local_device).run()
        return {**fields, "init": job.init}
    except ReferenceLost as loss:
        return {"lost": str(loss)}
    except NotInstalled as reason:
        return {"status": "skip", "message": str(reason)}
    except BadCase as problem:
        return {"status": "error", "message": str(problem)}
