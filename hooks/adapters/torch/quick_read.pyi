from typing import Any

from opscope.hooks.record import Entry

def read(context: tuple[Any, ...], /, *arguments: Any) -> Entry: ...
