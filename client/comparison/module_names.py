"""Gives the modules of two runs the same names, through wrappers and renamings."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from opscope.client.report import wording

Names = dict[str, str]
"""From a run's own path for a module to the name that both runs use."""

_WRAPPERS = frozenset({"module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"})


def common_names(a: Collection[str], b: Collection[str], mapping: Mapping[str, str]) -> tuple[Names, Names]:
    """`mapping` gives B's path for a module of A, and so for those inside it."""
    own, others = with_parents(a), with_parents(b)
    _check("A", own, mapping.keys())
    _check("B", others, mapping.values())
    in_a, in_b = ({part for path in paths for part in path.split(".")} & _WRAPPERS for paths in (a, b))
    first = {path: _without(_renamed(path, mapping), in_a ^ in_b) for path in own}
    second = {path: _without(path, in_a ^ in_b) for path in others}
    if not mapping and set(first.values()) & set(second.values()) <= {""}:
        first = _unwrapped(first, set(second.values()))
        second = _unwrapped(second, set(first.values()))
    return first, second


def lone_modules(a: Names, b: Names) -> list[str]:
    """A note, if each run has modules that the other lacks."""
    lone = [
        [path for path, name in one.items() if name and name not in others]
        for one, others in ((a, set(b.values())), (b, set(a.values())))
    ]
    if not all(lone):
        return []
    only_a, only_b = map(wording.listing, lone)
    return [f"Only A has the modules {only_a}, and only B has {only_b}. Map any that were renamed."]


def outward(path: str) -> Iterator[str]:
    """The path, and those of the modules round it, out to the root's empty one."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def with_parents(paths: Collection[str]) -> list[str]:
    return list(dict.fromkeys(itertools.chain([""], *([*outward(path)][::-1] for path in paths))))


def _check(label: str, known: list[str], named: Collection[str]) -> None:
    for path in named:
        if path not in known:
            raise ValueError(
                f"the mapping names {path!r}, but {label} has no such module. "
                f"It has {wording.listing(known[1:], most=12) or 'none'}."
            )


def _renamed(path: str, mapping: Mapping[str, str]) -> str:
    for prefix in outward(path) if mapping else ():
        if prefix in mapping:
            return f"{mapping[prefix]}.{path.removeprefix(prefix).lstrip('.')}".strip(".")
    return path


def _without(path: str, wrappers: Collection[str]) -> str:
    return ".".join(part for part in path.split(".") if part not in wrappers) if wrappers else path


def _unwrapped(names: Names, others: set[str]) -> Names:
    """Drops the prefix under which this run holds most of the other's modules, if there is one."""
    holders = Counter(
        prefix
        for name in set(names.values())
        for prefix in outward(name)
        if prefix and prefix != name and name[len(prefix) + 1 :] in others
    )
    for prefix, held in holders.most_common(1):
        if 2 * held >= len(others):
            return {path: _renamed(name, {prefix: ""}) for path, name in names.items()}
    return names
