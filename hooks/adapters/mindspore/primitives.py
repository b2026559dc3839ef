"""A `Primitive` instance as plain data: its class, and the arguments that make its like."""

from __future__ import annotations

from typing import Any


def settings_of(primitive: Any) -> dict[str, Any]:
    """The constructor's arguments. A number or a flag that has been changed since has its new value."""
    settings = dict(getattr(primitive, "init_attrs", ()))
    settings.pop("name", None)
    for name, given in settings.items():
        # Other values are kept in a form that the constructor would refuse, such as a string as a number.
        now = getattr(primitive, name, None)
        if isinstance(given, int | float) and type(now) is type(given):
            settings[name] = now
    return settings
