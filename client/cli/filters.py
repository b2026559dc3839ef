"""The flags that choose which records a command keeps, which ops it bypasses, and whether it explains."""

from __future__ import annotations

import argparse
from typing import Any

_LARGEST_NUMBER = 10**12


def add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "Separate several values with commas, or repeat the flag.")
    for flag, parse, metavar, meaning in (
        ("--ops", _words, "PATTERNS", "only ops whose name matches, such as 'linear,conv*'"),
        ("--modules", _words, "PATTERNS", "only modules whose path matches, and all inside them"),
        ("--phases", _words, "PHASE", "only forward, or only backward"),
        ("--steps", _numbers, "NUMBERS", "only these steps, from 0, such as 0,2 or 10-12"),
        ("--ranks", _numbers, "NUMBERS", "only these ranks of a distributed job"),
    ):
        group.add_argument(flag, type=parse, action="extend", metavar=metavar, help=meaning)
    group.add_argument("--level", choices=("op", "module"), default="op", help="record ops, or whole modules")


def add_bypass_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bypass",
        metavar="OPS",
        type=_words,
        action="extend",
        help="run these ops on the host's reference, forward and backward, such as gelu,silu",
    )


def add_explain_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--explain",
        action="store_true",
        help="rerun each wrong call on its device, to find what mends it and its smallest form",
    )


def filter_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `capture` and `audit`."""
    return {
        name: getattr(arguments, name) for name in ("ops", "modules", "phases", "level", "steps", "ranks")
    }


def _words(text: str) -> list[str]:
    words = text.replace(",", " ").split()
    if not words:
        raise argparse.ArgumentTypeError("it is empty; give a value, or leave the flag out")
    return words


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for word in _words(text.strip("[] ")):
        first, dash, last = word.partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < 100_000):
            raise argparse.ArgumentTypeError(f"{word!r} is neither a number from 0 nor a range such as 10-12")
        if int(last) > _LARGEST_NUMBER:
            raise argparse.ArgumentTypeError(f"{word!r} is past the limit of {_LARGEST_NUMBER:,}")
        numbers += range(int(first), int(last) + 1)
    return numbers
