from typing import Any

from opscope.hooks.ops.record import TensorEntry

def read(context: tuple[Any, ...], /, *arguments: Any) -> TensorEntry: ...
