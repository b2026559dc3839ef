"""Pickles a user's reference function for the reference process."""

from __future__ import annotations

import sys

from opscope.hooks.libraries import SHIPPED


def dumps(value: object) -> bytes:
    """Pickles a callable for a process that cannot import the user's modules: they go by value."""
    import cloudpickle

    own = [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get(SHIPPED)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        data: bytes = cloudpickle.dumps(value)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    return data
