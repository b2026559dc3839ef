"""Finds this host's devices without importing a framework."""

from __future__ import annotations

import itertools
import logging
import os
from typing import NamedTuple

from opscope.hooks.vendors import KINDS, NO_DEVICE_VISIBLE, VENDORS

log = logging.getLogger(__name__)

_MOST_DEFAULT_SLOTS = 4
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Device(NamedTuple):
    name: str
    """In the pool, such as `cuda:2`."""
    local_name: str
    """In its worker, which sees no other: `cpu`, or `cuda:0` whichever card it is."""
    threads: int
    environment: dict[str, str]
    """What its worker's environment needs besides the supervisor's."""


class _Found(NamedTuple):
    """The devices of one kind that this process may use."""

    variable: str
    ids: list[str]
    certain: bool
    """False if neither the vendor's tool nor the variable said anything."""


def discover(devices: str) -> list[Device]:
    """The devices that `auto`, or a list such as `cuda:2,cuda:5`, stands for on this host."""
    words = [word.strip() for word in devices.split(",") if word.strip()]
    if not words:
        raise ValueError("no device was given; give `auto`, or a list such as cuda:2,cuda:5 or cpu:0")
    if words == ["auto"]:
        words = [kind for kind in KINDS[1:] if _find(kind).ids] or ["cpu"]
    chosen = [choice for word in words for choice in _expand(word)]
    names = [name for name, _ in chosen]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice in {devices!r}; a device has one worker")
    threads = max(1, _cores() // len(chosen))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        threads = min(threads, int(asked))
    shares = dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return [Device(name, _local_name(name), threads, {**shares, **visible}) for name, visible in chosen]


def _expand(word: str) -> list[tuple[str, dict[str, str]]]:
    """The name and the visibility variables of each device that one word stands for."""
    kind, colon, id_ = word.partition(":")
    if kind not in KINDS or (colon and not id_) or (kind == "cpu" and colon and not id_.isdecimal()):
        raise ValueError(
            f"{word!r} is not a device; give `auto`, or a list such as cuda:2,cuda:5 "
            f"(the kinds are {', '.join(KINDS)})"
        )
    if kind == "cpu":
        slots = [int(id_)] if id_ else range(min(_cores(), _MOST_DEFAULT_SLOTS))
        return [(f"cpu:{slot}", NO_DEVICE_VISIBLE) for slot in slots]
    found = _find(kind)
    if id_ and not found.certain:
        log.warning("no %s device was found on this host; %s is taken on trust", kind, word)
    elif not found.ids or (id_.isdecimal() and id_ not in found.ids):
        allowed = os.environ.get(found.variable)
        reason = f"{len(found.ids)} are available" if allowed is None else f"{found.variable} is {allowed!r}"
        raise ValueError(f"this host offers no {word}: {reason}. Give another device, or `auto`")
    elif id_ and id_ not in found.ids and found.variable in os.environ:
        raise ValueError(f"{word} is not in {found.variable}, which is {os.environ[found.variable]!r}")
    # CUDA numbers the fastest card first unless told otherwise, and nvidia-smi goes by bus.
    order = (
        {} if {found.variable, "CUDA_DEVICE_ORDER"} & set(os.environ) else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    )
    return [
        (f"{kind}:{entry.replace('/', '-')}", {found.variable: entry, **order})
        for entry in ([id_] if id_ else found.ids)
    ]


def _find(kind: str) -> _Found:
    counted = [(vendor.probe(), vendor) for vendor in VENDORS if vendor.kind == kind]
    count, vendor = max(counted, key=lambda row: (row[0], any(map(os.environ.get, row[1].variables))))
    for variable in vendor.variables:
        if variable in os.environ:
            entries = map(str.strip, os.environ[variable].split(","))
            # The drivers stop at the first entry that names no device.
            ids = itertools.takewhile(lambda entry: entry not in ("", "-1", "NoDevFiles"), entries)
            return _Found(variable, list(ids), True)
    if "SLURM_JOB_ID" in os.environ:  # Slurm sets the variable for what it grants. The rest is not ours.
        return _Found(vendor.variables[0], [], True)
    return _Found(vendor.variables[0], [str(index) for index in range(count)], count > 0)


def _local_name(name: str) -> str:
    kind = name.partition(":")[0]
    return "cpu" if kind == "cpu" else f"{kind}:0"


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))
