"""A case of a table and a call of a sweep are explained before the same judge that failed them."""

from __future__ import annotations

from typing import Any

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.suspects import Suspect
from opscope.hooks.auditing.trials.device_call import DeviceCall
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.call import OpCall
from opscope.hooks.tensors.dtypes import name_of
from opscope.worker.cases.case import BadCase, Case
from opscope.worker.cases.functions import tensors_in
from opscope.worker.cases.golden import Golden
from opscope.worker.cases.kernel import Kernel
from opscope.worker.explanation.subject import Subject
from opscope.worker.sweep.checker import other_dtype


class TableCase(Subject):
    def __init__(self, case: Case, call: OpCall, device: str) -> None:
        kernel = Kernel(case, device)
        self._golden = Golden(case, kernel, evidence=True)
        # Its reference is then given the table's own arguments, whatever the kernel is given.
        self._is_fixed = bool(case.reference or kernel.outs)

        def function(*args: Any, **kwargs: Any) -> list[Any]:
            return tensors_in(kernel.function(*args, **kwargs), kernel.framework)

        super().__init__(Suspect(call, function), device)
        self.named = kernel.function

    def accepts(self, call: OpCall) -> bool:
        return not (self._is_fixed and call.template != self.call.template) and super().accepts(call)

    def _replay(self, call: OpCall) -> None:
        self._golden.replay(call)

    def _judge(self, ran: DeviceCall) -> Judgement:
        try:
            return self._golden.judge(ran.call, ran.results)
        except BadCase as problem:
            return Judgement(reason=str(problem))


class SweptOp(Subject):
    def _judge(self, ran: DeviceCall) -> Judgement:
        fault = ran.stray_write() or other_dtype(ran.call.output_dtypes, _dtypes_on_host(ran.call))
        return Judgement(HIGHEST_SCORE, fault=fault) if fault else super()._judge(ran)


def _dtypes_on_host(call: OpCall) -> list[str]:
    try:
        outputs = [] if call.backward or not call.inputs else REFERENCE.replay(call, wide=False).outputs
    except NoReference:
        return []
    return [name_of(output.dtype) for output in outputs if output is not None]
