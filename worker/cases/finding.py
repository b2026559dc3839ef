"""The finding of a call that was made by itself, and so has no place in a program."""

from __future__ import annotations

from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Finding
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.tensors.dtypes import name_of


def finding_of(call: OpCall, got: Results, fault: Fault, when: str = "") -> Finding:
    inputs, outputs = (
        tuple((array.shape, name_of(array.dtype)) for array in arrays if array is not None)
        for arrays in (call.inputs, got.outputs)
    )
    return Finding(
        record=f"{call.op}.0.{call.phase}",
        op=call.op,
        phase=call.phase,
        step=0,
        module="",
        file="",
        line=0,
        kind=fault.kind,
        message=when + fault.message,
        inputs=inputs,
        input_names=call.input_names,
        outputs=outputs,
        worst=fault.worst,
        excess=fault.excess,
        evidence=fault.evidence,
    )
