"""What each reason for not judging a record means for the verdict, and what the user can do about it."""

from __future__ import annotations

from opscope.hooks.frameworks.replayer import NO_KERNEL, NOT_REPEATABLE, OPAQUE, REFERENCE_FAILED
from opscope.hooks.ops.traits import GRADIENT_SCALING, NOT_UNIQUE, RANDOM, STORAGE_VIEW, UNINITIALISED

RAISED = "it raised"
COLLECTIVE = "collective"
BY_ITS_OPS = "judged by the ops inside"
ON_SHARDS = "its result on this rank does not follow from this rank's shards"
EARLIER_STEP = "its forward pass was in an earlier step"
ON_PURPOSE = "its gradient differs on purpose"
TOO_NOISY = "its forward is too noisy for finite differences"
UNREADABLE = "a tensor has no dense values"
RANDOM_INSIDE = "it draws random numbers as it computes"
UNUSED_RANDOM = "random, and never used"
WHOLE_MODULE = "module with no reference"
NOT_EAGER = "its graph fails when it is run eagerly"
NO_WIDE_GRAPH = "its graph fails in float64"
UNTRACED = "its gradients could not be told apart"
ILL_CONDITIONED = "rounding alone can make its graph fail"
BYPASSED = "bypassed"
REPEAT = "a repeat that a quick audit passed over"
NEEDS_VALUES = "the runs split it differently, and only summaries were kept"
NO_READING = "the split run's tensors could not be put together into it"
OTHER_FORM = "the runs hold it in different forms, and what is made from it agrees"
NO_PARAMETER = "the other run has no such parameter"
INPUTS_LOST = "its inputs could not be kept"
REFERENCE_LOST = "the reference process was lost"

NOTHING_TO_JUDGE = frozenset(
    {RANDOM, UNUSED_RANDOM, UNINITIALISED, STORAGE_VIEW, RAISED, ON_PURPOSE, BY_ITS_OPS, OTHER_FORM}
)
"""Such a record computes nothing that could be right or wrong, so it leaves a report complete."""

LOST = frozenset({INPUTS_LOST, REFERENCE_LOST})
"""The record could have been judged, and opscope failed to."""

_GIVE_A_REFERENCE = "Name a plain version with --reference OP=MODULE:FUNCTION, or references={OP: function}"
_RUN_EAGERLY = "Set TORCH_COMPILE_DISABLE=1 to audit its ops as eager code"
ADVICE = {
    **dict.fromkeys((NOT_EAGER, NO_WIDE_GRAPH, UNTRACED, ILL_CONDITIONED), _RUN_EAGERLY),
    OPAQUE: _GIVE_A_REFERENCE,
    NO_KERNEL: _GIVE_A_REFERENCE,
    NOT_REPEATABLE: _GIVE_A_REFERENCE,
    TOO_NOISY: f"Audit it in float32. Or: {_GIVE_A_REFERENCE}",
    WHOLE_MODULE: "Audit at the level of ops, or give a reference under the name of the module's class",
    REFERENCE_FAILED: "It needs a reference that takes the op's own arguments, as float64 tensors on the CPU",
    RANDOM_INSIDE: "Turn its dropout off for the audit",
    GRADIENT_SCALING: "The scaler's kernels have no float64 form. Disable it for a complete audit",
    NOT_UNIQUE: "It differs from the replay and may be right too. Check it by what it must satisfy",
    EARLIER_STEP: "Only the inputs of the current step are kept. End a step after its last backward pass",
    COLLECTIVE: "A collective is judged when all of its ranks audit it. A send or a receive never is",
    ON_SHARDS: "Redistribute its inputs before the op, or audit the model in one process",
    NEEDS_VALUES: "Capture both runs with --tensors",
    INPUTS_LOST: "Make room, set TMPDIR or raise OPSCOPE_AUDIT_MEMORY_MIB, and run again",
    REFERENCE_LOST: "Check the host's free memory and limits, and run again",
}
