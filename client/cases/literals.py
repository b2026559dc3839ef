"""Reads a cell as a Python literal. The text is parsed, and never evaluated."""

from __future__ import annotations

import ast
import math
import unicodedata
import warnings
from typing import Any

from opscope.hooks.printable import printable

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "nan": math.nan}
# What a spreadsheet's autocorrection makes of quotes and minus signs.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\n\r", "''\"\"--  ")


def parse_literal(text: str) -> Any:
    """Numbers, strings, tuples, lists and dicts, with `inf` and `nan`. A bare word is a string."""
    source = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY).strip()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source, mode="eval")
        return _value(tree.body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        unclosed = sum(map(source.count, "([{")) > sum(map(source.count, ")]}"))
        hint = ". In a CSV file, a cell with commas goes in double quotes" if unclosed else ""
        raise ValueError(f"{excerpt(text)} is not a Python literal: {problem}{hint}") from None


def excerpt(value: object) -> str:
    """A cell, or a part of one, short enough for a message."""
    text = printable(" ".join(str(value).split()))
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value) if not isinstance(value, bytes):
            return value
        case ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values) if all(isinstance(k, ast.Constant | ast.Name) for k in keys):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(value=ast.Name(id=module), attr=word):
            return _WORDS[word] if word in ("inf", "nan") else f"{module}.{word}"
        case ast.Call(ast.Name(id="float"), [ast.Constant(value=str() | int() | float() as number)], []):
            return float(number)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if isinstance(magnitude := _value(operand), int | float | complex):
                return -magnitude if isinstance(sign, ast.USub) else magnitude
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, ast.Constant(value=complex() as imaginary)):
            if isinstance(real := _value(left), int | float):
                return real + imaginary if isinstance(sign, ast.Add) else real - imaginary
    shown = excerpt(ast.unparse(node) if node else "**")
    raise ValueError(f"{shown} is not a literal, and cells are never evaluated: write out its value")
