"""Finds this host's devices without importing a framework."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from opscope.hooks.vendors.registry import no_device_visible, vendors, vendors_of
from opscope.hooks.vendors.vendor import Vendor

log = logging.getLogger(__name__)

_MOST_DEFAULT_SLOTS = 4
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Device(NamedTuple):
    name: str
    """In the pool, such as `cuda:2`."""
    local_name: str
    """In its worker: `cpu`, or `cuda:0` whichever card it is if it sees no other."""
    threads: int
    environment: dict[str, str]
    """What its worker's environment needs besides the supervisor's."""


class _Found(NamedTuple):
    """The devices of one vendor that this process may use."""

    vendor: Vendor
    ids: list[str]
    present: bool = False
    """Whether the vendor's own search found any device."""
    variable: str = ""
    """The one that is set, and so lists `ids`."""
    denied: str = ""
    """Why there are none, if they are hidden or belong to other jobs."""
    failure: str = ""
    """Why the vendor's search failed, if it did."""


class _Choice(NamedTuple):
    name: str
    local_name: str
    environment: Mapping[str, str]


def discover(devices: str, *, init: bool = False, narrowed: bool = True) -> list[Device]:
    """The devices that `auto`, or a list such as `cuda:2,cuda:5`, stands for on this host.

    With `init`, a file may yet register a kind that no plug-in knows. Without `narrowed`, the workers share
    this process, and see all that it sees.
    """
    words = [word.strip() for word in devices.split(",") if word.strip()]
    if not words:
        raise ValueError("no device was given; give `auto`, or a list such as cuda:2,cuda:5 or cpu:0")
    find = functools.cache(_find)
    if words == ["auto"]:
        words = _automatic([find(kind) for kind in _kinds()])
    chosen = []
    for word in words:
        kind, id = _parsed(word, init)
        if kind == "cpu":
            slots = [int(id)] if id else range(min(_cores(), _MOST_DEFAULT_SLOTS))
            chosen += [_Choice(f"cpu:{slot}", "cpu", no_device_visible()) for slot in slots]
        elif kind in _kinds():
            chosen += [_choice(find(kind), each, narrowed) for each in _ids(find(kind), id)]
        else:
            name = f"{kind}:{int(id or 0)}"
            chosen.append(_Choice(name, name, {}))
    names = [choice.name for choice in chosen]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice in {devices!r}; a device has one worker")
    threads = max(1, _cores() // len(chosen))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        threads = min(threads, int(asked))
    shares = dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return [Device(name, local, threads, {**shares, **visible}) for name, local, visible in chosen]


def misplacement(name: str, local_name: str, used: Collection[str]) -> str:
    """Why work whose tensors were on the devices `used` says nothing of device `name`. Empty if it does.

    Work on an accelerator may use the host too.
    """
    used = {device if ":" in device else f"{device}:0" for device in used} - {"meta:0"}
    if others := sorted(used - {local_name, "cpu:0"}):
        fact = f"the target was given {name}, and ran on {', '.join(others)}"
    elif used and local_name != "cpu" and local_name not in used:
        fact = f"nothing ran on {name}: the target's tensors were on cpu"
    else:
        return ""
    return f"{fact}. Give it a parameter named `device`, and move its model and inputs there."


def _kinds() -> list[str]:
    return list(dict.fromkeys(vendor.kind for vendor in vendors()))


def _parsed(word: str, init: bool) -> tuple[str, str]:
    kind, colon, id = word.partition(":")
    is_numbered = not colon or id.isdecimal()
    if kind in _kinds() and (id or not colon):
        return kind, id
    if is_numbered and (kind == "cpu" or (init and kind.isidentifier() and kind != "auto")):
        return kind, id
    raise ValueError(
        f"{word!r} is not a device; give `auto`, or a list such as cuda:2,cuda:5. The kinds are "
        f"{', '.join(['cpu', *_kinds()])}, and any that a plug-in or the --init file registers"
    )


def _automatic(kinds: list[_Found]) -> list[str]:
    """A variable alone is weak evidence: Slurm sets those of several vendors for one card."""
    usable = [found for found in kinds if found.ids and not found.failure]
    chosen = [found for found in usable if found.present] or usable[:1]
    reasons = [
        found.failure or found.denied for found in kinds if found.failure or (found.present and found.denied)
    ]
    if not chosen:
        reason = "; ".join(reasons) or f"no device of the kinds {', '.join(_kinds())} was found"
        log.warning("using the CPU, since %s", reason)
    elif reasons:
        log.warning("some devices are left out, since %s", "; ".join(reasons))
    return [found.vendor.kind for found in chosen] or ["cpu"]


def _ids(found: _Found, id: str) -> list[str]:
    """Those that `KIND:id` stands for, or a bare `KIND`."""
    word = f"{found.vendor.kind}:{id}" if id else found.vendor.kind
    is_known = found.present or found.variable or found.denied
    if id and not is_known:
        cause = found.failure or f"no {found.vendor.kind} device was found on this host"
        log.warning("%s; %s is taken on trust", cause, word)
        return [id]
    if not id and found.ids:
        return found.ids
    # A tool lists indexes, and its runtime takes UUIDs as well.
    if id in found.ids or (id and found.ids and not found.variable and not id.isdecimal()):
        return [id]
    if found.variable:
        reason = f"{found.variable} is {os.environ[found.variable]!r}"
    else:
        reason = found.denied or found.failure or f"{len(found.ids)} are available ({', '.join(found.ids)})"
    raise ValueError(
        f"this host offers no {word}: {reason.removesuffix(' ()')}. Give another device, or `auto`"
    )


def _choice(found: _Found, id: str, narrowed: bool) -> _Choice:
    vendor = found.vendor
    name = f"{vendor.kind}:{id.replace('/', '-')}"
    if narrowed and vendor.variables:
        return _Choice(name, f"{vendor.kind}:0", vendor.narrow(found.variable or vendor.variables[0], id))
    return _Choice(name, f"{vendor.kind}:{found.ids.index(id) if found.variable else id}", {})


def _find(kind: str) -> _Found:
    """Of the vendors that share a kind, the one with the best evidence."""
    candidates = map(_search, vendors_of(kind))
    return max(candidates, key=lambda found: (found.present, bool(found.failure), bool(found.variable)))


def _search(vendor: Vendor) -> _Found:
    try:
        ids = [str(id) for id in vendor.find()]
        found = _Found(vendor, ids, present=bool(ids))
    except OSError as error:
        found = _Found(vendor, [], failure=str(error))
    if variable := next((name for name in vendor.variables if name in os.environ), ""):
        entries = map(str.strip, os.environ[variable].split(","))
        # The drivers stop at the first entry that names no device.
        ids = list(itertools.takewhile(lambda entry: entry not in ("", "-1", "NoDevFiles"), entries))
        denied = "" if ids else f"{variable} is {os.environ[variable]!r}"
        return found._replace(ids=ids, variable=variable, denied=denied)
    return _within_slurm_job(found) if "SLURM_JOB_ID" in os.environ else found


def _within_slurm_job(found: _Found) -> _Found:
    """Where no variable lists the job's devices: Slurm has none for NPUs, nor for a GPU with no `File=`."""
    vendor, granted = found.vendor, os.environ.get("SLURM_GPUS_ON_NODE", "0")
    if vendor.set_by_slurm:
        if not granted.isdecimal() or not int(granted):
            return found._replace(ids=[], denied="the Slurm job was granted no GPU")
        found = found._replace(ids=found.ids[: int(granted)])
    if found.ids and vendor.variables:
        log.warning(
            "Slurm does not say which %s devices it granted; on a shared node, set %s",
            vendor.kind,
            vendor.variables[0],
        )
    return found


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))
