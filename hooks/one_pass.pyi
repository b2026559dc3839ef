from typing import Any

def figures_of(
    elements: Any, first_block: int, weights: bytes, /
) -> tuple[float, float, float, float, tuple[float, ...]]: ...
