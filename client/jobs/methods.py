"""The methods of a client that run a job kind other than a plain call.

Each kind's module is imported on first use, which keeps a client's start quick.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from opscope.client.request import Request, Target

if TYPE_CHECKING:
    from opscope.client.future import RequestFuture
    from opscope.client.jobs.measure import Timing
    from opscope.client.report.report import Report
    from opscope.hooks.auditing.results import Finding, Outcome
    from opscope.hooks.trace.trace import Trace
    from opscope.hooks.watching.options import Options as WatchOptions
    from opscope.worker.cases.case import Case, Options
    from opscope.worker.sweep.cell import Cell


class Jobs(ABC):
    @abstractmethod
    def _send(self, request: Request) -> RequestFuture:
        """Submits a request with this client's device, timeout and retries."""

    @abstractmethod
    def _send_ranks(self, ranks: Sequence[Request]) -> RequestFuture:
        """As `_send`, for a request with each rank's own callbacks. Without `nproc` there is one."""

    @abstractmethod
    def _send_to(self, device: str, request: Request) -> RequestFuture:
        """Submits a request for that very device, with none of this client's options."""

    @property
    @abstractmethod
    def _nproc(self) -> int | None: ...

    def measure(
        self,
        target: Target,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        repeats: int | None = None,
        min_time: float | None = None,
        output: bool = False,
        by_op: bool = False,
    ) -> Timing:
        """Times `target(*args, **kwargs)` on a device that runs nothing else.

        `repeats` fixes the number of samples, and `min_time` the least seconds to spend on them.
        `output` returns the first call's result too, and `by_op` shows where the time goes.
        """
        from opscope.client.jobs.measure import measure

        request = Request("measure", target, args, kwargs or {})
        return measure(self._send, request, repeats=repeats, min_time=min_time, output=output, by_op=by_op)

    def capture(
        self,
        target: Target,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        tensors: bool = False,
        path: str | os.PathLike[str] | None = None,
        value: bool = True,
        on_progress: Callable[[int, int], None] | None = None,
        bypass: str | Iterable[str] | None = None,
        ops: str | Iterable[str] | None = None,
        modules: str | Iterable[str] | None = None,
        phases: str | Iterable[str] | None = None,
        level: str = "op",
        steps: int | Iterable[int] | None = None,
        ranks: int | Iterable[int] | None = None,
    ) -> Trace | list[Trace]:
        """Runs `target(*args, **kwargs)` on a device and records every op.

        `tensors` keeps values as well as summaries. With `path`, records go to that file as they arrive.
        `value=False` leaves the target's result on the worker. `on_progress` is called with the numbers of
        records and of bytes so far. The other arguments are those of `opscope.hooks.capture`.
        Under `nproc` it gives a list by rank, and `run.opscope` stands for `run.rank0.opscope` and so on.
        """
        from opscope.client.jobs.capture import capture
        from opscope.hooks.recording.bypass import bypass_names
        from opscope.hooks.recording.filters import Filters

        filters = Filters.of(ops=ops, modules=modules, phases=phases, level=level, steps=steps, ranks=ranks)
        request = Request("capture", target, args, kwargs or {}, {"bypass": bypass_names(bypass)})
        traces = capture(
            self._send_ranks, self._nproc, request, filters,
            tensors=tensors, path=path, value=value, on_progress=on_progress,
        )  # fmt: skip
        return traces if self._nproc else traces[0]

    def audit(
        self,
        target: Target,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        references: Mapping[str, Callable[..., Any] | str] | None = None,
        on_progress: Callable[[Outcome], None] | None = None,
        quick: bool = False,
        explain: bool = False,
        bypass: str | Iterable[str] | None = None,
        ops: str | Iterable[str] | None = None,
        modules: str | Iterable[str] | None = None,
        phases: str | Iterable[str] | None = None,
        level: str = "op",
        steps: int | Iterable[int] | None = None,
        ranks: int | Iterable[int] | None = None,
    ) -> Report:
        """Runs `target(*args, **kwargs)` on a device and judges each op against a float64 replay.

        `references` maps an op's name to a plain version of it: a callable, or `module:function`.
        `on_progress` is called with the verdicts and findings so far, as they arrive.
        `quick` judges each kind of call once, and samples its repeats and the rows of large ops.
        `explain` reruns each wrong call afterwards, to find what mends it and its smallest form.
        The other arguments are those of `opscope.hooks.capture`.
        """
        from opscope.client.jobs.audit import audit
        from opscope.hooks.recording.bypass import bypass_names
        from opscope.hooks.recording.filters import Filters

        filters = Filters.of(ops=ops, modules=modules, phases=phases, level=level, steps=steps, ranks=ranks)
        settings = {"bypass": bypass_names(bypass), "quick": bool(quick)}
        request = Request("audit", target, args, kwargs or {}, settings)
        return audit(
            self._send_ranks,
            self._send_to,
            self._nproc,
            request,
            filters,
            references=references or {},
            explains=explain,
            on_progress=on_progress,
        )

    def watch_on_worker(
        self,
        target: Target,
        options: WatchOptions,
        references: Mapping[str, str],
        on_findings: Callable[[Sequence[Finding], Report], None],
    ) -> Report:
        """For `opscope watch`. It is not part of the public interface."""
        from opscope.client.jobs.watch import watch

        return watch(self._send_ranks, self._nproc, target, options, references, on_findings)

    def submit_case(self, case: Case, table: str, options: Options) -> RequestFuture:
        """For `opscope test`: sends one case of the file `table`. It is not part of the public interface."""
        from opscope.client.jobs.case import case_request

        return self._send(case_request(case, table, options))

    def explain_finding(
        self, finding: Finding, device: str, request: Request, take: Callable[[Finding], None]
    ) -> None:
        """For `--explain`: see `jobs.explain.explain`. It is not part of the public interface."""
        from opscope.client.jobs.explain import explain

        explain(finding, partial(self._send_to, device), request, take)

    def submit_sweep(
        self,
        cell: Cell,
        timeout: float,
        on_call: Callable[[Any], None] | None = None,
        *,
        shrinks: bool = True,
    ) -> RequestFuture:
        """For `opscope sweep`: sends one cell. It is not part of the public interface."""
        settings = {"cell": cell, "timeout": timeout, "announces": on_call is not None, "shrinks": shrinks}
        return self._send(Request("sweep", None, settings=settings, on_event=on_call))

    def submit_sweep_plan(self, *, lists_ops: bool) -> RequestFuture:
        """For `opscope sweep`: asks what a worker can run. It is not part of the public interface."""
        return self._send(Request("sweep_plan", None, settings={"lists_ops": lists_ops}))
