"""Loads the vendors' plug-ins."""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points

from opscope.hooks.vendors.deviation import Deviation
from opscope.hooks.vendors.known_deviations import CPU
from opscope.hooks.vendors.vendor import Vendor

log = logging.getLogger(__name__)

_GROUP = "opscope.vendors"
_OURS = "opscope.hooks.vendors.known"
_NAMES = ("nvidia", "amd", "ascend", "cambricon", "intel", "gaudi", "apple")


@functools.cache
def vendors() -> tuple[Vendor, ...]:
    """Other packages' come first, so that they take the place of ours for the same kind."""
    ours = [EntryPoint(name, f"{_OURS}:{name.upper()}", _GROUP) for name in _NAMES]
    found = []
    for point in sorted([*entry_points(group=_GROUP), *ours], key=lambda point: point.module == _OURS):
        try:
            vendor = point.load()
            if not isinstance(vendor, Vendor):
                raise TypeError("it is not an opscope.hooks.Vendor")
        except Exception as error:  # One broken package must not stop work on every other device.
            log.warning("the plug-in %s (%s) is left out: %r", point.name, point.value, error)
        else:
            found.append(vendor)
    return tuple(found)


def vendors_of(kind: str) -> list[Vendor]:
    return [vendor for vendor in vendors() if vendor.kind == kind]


def back_ends(framework: str) -> dict[str, str]:
    """By kind of device, what `framework` needs to run on it."""
    known = [vendor for vendor in reversed(vendors()) if framework in vendor.back_ends]
    return {vendor.kind: vendor.back_ends[framework] for vendor in known}


def no_device_visible() -> dict[str, str]:
    """The environment of a process that is to use the CPU alone."""
    return {variable: "" for vendor in vendors() for variable in vendor.variables}


def vendor_versions(kind: str) -> dict[str, str]:
    return {name: str(text) for vendor in vendors_of(kind) for name, text in vendor.versions().items()}


@functools.cache
def precision_reader(kind: str, framework: str) -> Callable[[int], Mapping[str, str]]:
    """The function that `Vendor.precision` names. With none, nothing is lowered."""
    names = [vendor.precision[framework] for vendor in vendors_of(kind) if framework in vendor.precision]
    return pkgutil.resolve_name(names[0]) if names else lambda index: {}


@functools.cache
def known_deviations(kind: str, framework: str, op: str) -> tuple[Deviation, ...]:
    rows = [*(row for vendor in vendors_of(kind) for row in vendor.deviations), *CPU]
    return tuple(
        row for row in rows if (row.device, row.framework) == (kind, framework) and op in row.ops.split()
    )


@functools.cache
def vendor_references() -> dict[str, str]:
    """By `library::op`, the name of a plain version."""
    return {op: name for vendor in reversed(vendors()) for op, name in vendor.references.items()}
