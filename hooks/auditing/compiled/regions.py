"""An audit's verdict on each call of a compiled region, and the finding that a wrong one becomes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.compiled.search import Diagnosis, Search, first_line, judged, suspects_alone
from opscope.hooks.auditing.findings_log import FindingsLog
from opscope.hooks.auditing.gaps import NO_WIDE_GRAPH, NOT_EAGER, UNTRACED
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.record_check import Forward, RecordCheck, Twin
from opscope.hooks.auditing.results import Evidence, Finding, Verdict, source_around
from opscope.hooks.auditing.saved_inputs import SavedInputs
from opscope.hooks.frameworks.graphs import Execution, Node, RegionCall
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.op import TRACED_FUNCTION
from opscope.hooks.ops.record import BACKWARD, FORWARD, Record
from opscope.hooks.tensors.dtypes import name_of


class TwinCheck(RecordCheck):
    """Of a built-in op of an eager twin. Its kernel is not the compiled one, so it is never `wrong`."""

    @staticmethod
    def suits(record: Record) -> bool:
        """Whether the region's replay covers the op. A hand-written backward may still be wrong."""
        return record.kind == "builtin" or (record.op == TRACED_FUNCTION and record.phase == FORWARD)

    def _judge(self) -> Judgement:
        record, traits = self._record, self._forward.traits
        given = [entry for entry in (*record.outputs, *record.grad_inputs) if entry]
        may_lose = traits.counts or traits.adds or (traits.pointwise and record.phase == FORWARD)
        if may_lose or any(entry.nan_count or entry.inf_count or entry.dtype == "float16" for entry in given):
            return replace(super()._judge(), fault=None)
        return Judgement(0.0)


class RegionCheck(RecordCheck):
    doubt = ""
    """As `Execution.doubt`."""

    def _judge(self) -> Judgement:
        try:
            execution = self._execution()
        except NoReference:
            raise
        except Exception as error:  # The program goes on, as it would have.
            raise NoReference(NOT_EAGER, first_line(error)) from error
        self.doubt = execution.doubt
        judgement = judged(execution)
        return replace(judgement, reason=NO_WIDE_GRAPH) if judgement.reason == REFERENCE_FAILED else judgement

    def _execution(self) -> Execution:
        record, region, got = self._record, self._forward.region, self._got
        assert region
        if record.phase == BACKWARD:
            region.twin_backward(self.call)
            if not any(record.grad_inputs):
                raise NoReference(UNTRACED)
        else:
            got = Results(
                got.outputs, {n: v for n, entry in record.changed.items() if (v := entry.value) is not None}
            )
        return region.execution(self.call, got)


@dataclass
class _Known:
    """Of one region, over all its calls."""

    findings: dict[str, int] = field(default_factory=dict)
    """The number of each phase's."""
    doubted: set[str] = field(default_factory=set)
    """The phases that differ from the replay, and were searched in vain for a fault that no doubt excuses."""
    suspects: dict[bool, int] | None = None
    """As `suspects_alone` gives them."""


class Regions:
    def __init__(self, log: FindingsLog, saved_inputs: SavedInputs) -> None:
        self._log, self._saved_inputs = log, saved_inputs
        self._known: dict[Hashable, _Known] = {}
        self._kinds_tried: set[Hashable] = set()

    def conclude(self, record: Record, forward: Forward, twin: Twin) -> Fault | None:
        """Gives the record its verdict. Returns its fault, if it has one."""
        region, log = forward.region, self._log
        assert region
        region.references |= twin.references
        check = RegionCheck(record, forward, self._saved_inputs)
        known = self._known.setdefault(region.key, _Known())
        if record.phase == FORWARD and (stale := self._report_stale(record, check, region)):
            return stale
        judgement = check.judgement
        if judgement.score is None or not judgement.fault:
            if judgement.score is not None and record.phase == FORWARD:
                twin.forward_is_right = True
            self._look_closer(record, check, region, known)
            return None
        fault = judgement.fault
        # A wrong forward pass, or a wrong custom op, is cause enough.
        number = known.findings.get(record.phase, known.findings.get(FORWARD, twin.wrong_op))
        if number is not None:
            log.repeat(number, log.verdict(record, judgement.score))
            return fault
        if check.doubt and not twin.forward_is_right:
            return self._settle_doubt(record, check, region, known)
        verdict, number = log.verdict(record, judgement.score), log.new_number()
        log.report(number, check.finding(replace(fault, evidence=None)))  # The search may crash the compiler.
        found = self._search(record, check.call, region)
        log.withdraw(number)
        self._report(verdict, _finding(check, fault, found), known)
        return fault

    def _report_stale(self, record: Record, check: RegionCheck, region: RegionCall) -> Fault | None:
        """A graph that is no longer the program is wrong, however well it was compiled."""
        try:
            stale = region.staleness(check.call)
        except Exception as error:
            self._log.note(f"The guards of a compiled region could not be checked: {first_line(error)}")
            return None
        if not stale:
            return None
        fault = Fault("wrong", f"a graph that was traced for an earlier call ran again; {stale.message}")
        finding = replace(check.finding(fault), stage="dynamo", remedies=(stale.remedy,))
        finding = _placed(finding, [stale.node], is_narrowed=True)
        key = finding.file, finding.lines, finding.stage
        self._log.fold(key, self._log.verdict(record, HIGHEST_SCORE), lambda: finding)
        return fault

    def _report(self, verdict: Verdict, finding: Finding, known: _Known) -> None:
        """Each recompilation is another region, and has the same fault at the same lines."""
        key = finding.op, finding.phase, finding.file, finding.lines, finding.stage
        known.findings[verdict.phase] = self._log.fold(key, verdict, lambda: finding)

    def _settle_doubt(
        self, record: Record, check: RegionCheck, region: RegionCall, known: _Known
    ) -> Fault | None:
        """It is wrong only if a part of it is, in which nothing is in doubt."""
        fault = check.judgement.fault
        assert fault
        found = Diagnosis() if known.doubted else self._search(record, check.call, region)
        if not found.smallest or found.smallest.execution.doubt:
            known.doubted.add(record.phase)
            self._log.verdict(record, None, check.doubt, fault.message)
            return None
        self._report(self._log.verdict(record, check.judgement.score), _finding(check, fault, found), known)
        return fault

    def _look_closer(self, record: Record, check: RegionCheck, region: RegionCall, known: _Known) -> None:
        """In 16 bits a whole region's rounding hides a small fault, so each kind of node is tried alone."""
        judgement, backward = check.judgement, record.phase == BACKWARD
        if judgement.score is not None and region.is_coarse and known.suspects is None:
            known.suspects = {}
            self._log.show("compiling each kind of op of a 16-bit region alone")
            try:
                graph = next(region.subgraphs(check.call))
                known.suspects = suspects_alone(graph, record.differentiable or backward, self._kinds_tried)
                self._kinds_tried.update(node.kind for node in graph.nodes)
            except Exception as error:
                reason = first_line(error)
                self._log.unseen(
                    f"small faults in a 16-bit region are not seen ({reason})", "Audit it in float32 too"
                )
            self._log.show("")
        suspect = (known.suspects or {}).pop(backward, None)
        if suspect is not None and not known.findings:
            found = self._search(record, check.call, region, suspect)
            if found.smallest:
                fault = found.smallest.fault
                self._report(
                    self._log.verdict(record, fault.excess or HIGHEST_SCORE),
                    _finding(check, fault, found),
                    known,
                )
                return
            self._log.note(f"In {record.name}, an op was wrong beside others and not alone. {found.remark}")
        self._log.verdict(record, judgement.score, judgement.reason, judgement.detail)

    def _search(
        self, record: Record, call: OpCall, region: RegionCall, suspect: int | None = None
    ) -> Diagnosis:
        search = Search(record.phase == BACKWARD, self._log.show)
        try:
            return search.run(region.subgraphs(call), region.cache_remedy, suspect)
        finally:
            self._log.show("")


def _finding(check: RegionCheck, fault: Fault, found: Diagnosis) -> Finding:
    finding = replace(
        check.finding(replace(fault, evidence=None)), stage=found.stage, remedies=tuple(found.remedies)
    )
    subject = "in the compiled region"
    if trial := found.smallest:
        fault, execution = trial.fault, trial.execution
        call = replace(execution.call, inputs=execution.call.inputs[: len(execution.call.strides)])
        evidence = fault.evidence
        if execution.mismatch:
            evidence = Evidence.of_a_check(call)
        source = trial.subgraph.source(bool(execution.mismatch))
        finding = replace(
            finding,
            inputs=_shapes(call.inputs),
            input_names=call.input_names,
            outputs=_shapes(execution.got.outputs),
            worst=fault.worst,
            excess=fault.excess,
            kernels=tuple(dict.fromkeys(execution.kernels)),
            evidence=evidence
            and replace(evidence, call=call.mapped(lambda array: array.copy("K")), source=source),
        )
        ops = list(dict.fromkeys(node.op for node in found.nodes))
        subject = f"with only {', '.join(ops[:4])}{' and more' if len(ops) > 4 else ''} compiled"
    message = "; ".join(filter(None, (f"{subject}, {fault.message}", found.remark)))
    of_values = not (trial and trial.execution.mismatch)
    return _placed(replace(finding, message=message), found.nodes, bool(trial), of_values)


def _placed(finding: Finding, nodes: Sequence[Node], is_narrowed: bool, of_values: bool = True) -> Finding:
    """At the last node that is needed to show the fault. For wrong values, at the last that computes."""
    if not nodes:
        return finding
    last = max(reversed(nodes), key=lambda node: (bool(node.site.file), of_values and node.kind is not None))
    site = last.site
    if is_narrowed or len(nodes) == 1:
        finding = replace(finding, op=last.op, module=site.module, module_type=site.module_type)
    if site.file:
        lines = sorted({node.site.line for node in nodes if node.site.file == site.file})
        source = source_around(site.file, site.line)
        return replace(finding, file=site.file, line=site.line, lines=tuple(lines), source=source)
    return replace(finding, lines=(finding.line,))


def _shapes(arrays: Sequence[Array | None]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple((array.shape, name_of(array.dtype)) for array in arrays if array is not None)
