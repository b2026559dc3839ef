"""What a plug-in says about its devices. docs/devices.md has a whole example."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from opscope.hooks.vendors.deviation import Deviation


def _set_variable(variable: str, id: str) -> dict[str, str]:
    return {variable: id}


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """The object that an entry point of the group `opscope.vendors` names.

    Every process loads it, so its module must import no framework. Code that needs one is given by name, as
    `package.module:function`, and is imported only where it runs.
    """

    kind: str
    """As the frameworks name the devices: `npu` for `npu:0`."""
    find: Callable[[], Sequence[str]] = list
    """Gives the ids of this host's devices. It raises OSError, with the cause, if it could not look."""
    variables: tuple[str, ...] = ()
    """Those that say which devices a process sees. The first that is set counts."""
    narrow: Callable[[str, str], Mapping[str, str]] = _set_variable
    """Given that variable and an id, the environment of a process that sees this device alone."""
    set_by_slurm: bool = False
    """Whether Slurm sets a variable for the devices that it grants."""
    back_ends: Mapping[str, str] = field(default_factory=dict)
    """For `torch`, the package that registers the kind. For `mindspore`, the name of its target."""
    versions: Callable[[], Mapping[str, str]] = dict
    """Those of the driver and the toolkit, for a trace's header."""
    precision: Mapping[str, str] = field(default_factory=dict)
    """By framework, the name of a function that says what a device may now round float32 to.

    It takes the device's index, and gives a format by engine, such as `{"conv": "hf32"}`.
    """
    deviations: Sequence[Deviation] = ()
    """Each `Deviation` says where a kernel is less accurate by design."""
    references: Mapping[str, str] = field(default_factory=dict)
    """For each of its own ops, as `library::op`, the name of a plain version."""

    def __post_init__(self) -> None:
        for row in self.deviations:
            if not isinstance(row, Deviation) or row.device != self.kind:
                raise ValueError(f"{row!r} is not a Deviation of the device {self.kind!r}")
