"""What a client can leave in PyTorch. Settings are found by their form, so a new release's are found too."""

from __future__ import annotations

import copy
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils._config_module import _UNSET_SENTINEL, ConfigModule

from opscope.hooks.adapters.torch import custom_ops
from opscope.hooks.frameworks.client_state import ClientState, Setting
from opscope.hooks.libraries import is_library

_C: Any = torch._C
_ELEMENTS_PER_THREAD = 1 << 15  # ATen gives a thread no less.
_SETTER = re.compile(r"((?:\w*_)?)set_(?!\w*device)(\w+)")  # Asking for the current device would start it.


class TorchClientState(ClientState):
    def __init__(self, device: str) -> None:
        self._device_kind = device.partition(":")[0]
        self._settings = {
            **dict(_flags()),
            "torch's included dispatch keys": Setting(lambda: str(_C._dispatch_tls_local_include_set())),
            "torch's excluded dispatch keys": Setting(lambda: str(_C._dispatch_tls_local_exclude_set())),
            "torch's level of forward AD": Setting(lambda: torch.autograd.forward_ad._current_level),
            "torch's profiler": Setting(_C._autograd._profiler_enabled),
        }
        self._module_count = 0
        self._libraries = _watch_users_libraries()

    def settings(self) -> Mapping[str, Setting]:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for name, module in list(sys.modules.items()):
                if issubclass(type(module), ConfigModule):
                    self._settings[name] = Setting(
                        partial(_overrides, module), partial(_override, module), {}
                    )
        return self._settings

    def random_state(self) -> Any:
        back_end = getattr(torch, self._device_kind, None)
        started = hasattr(back_end, "get_rng_state") and getattr(back_end, "is_initialized", lambda: True)()
        return [
            (owner, owner.get_rng_state()) for owner in ([torch, back_end] if started else [torch]) if owner
        ]

    def set_random_state(self, state: Any) -> None:
        torch.seed()  # Also of a device that has not been started, for which a seed may be waiting.
        for owner, own_state in state or ():
            owner.set_rng_state(own_state)

    def drop_user_code(self) -> bool:
        dropped = bool(self._libraries) or _has_saved_tensors_hooks()
        for library in list(self._libraries):
            library._destroy()
        self._libraries.clear()
        while _has_saved_tensors_hooks():
            _C._autograd._pop_saved_tensors_default_hooks()
        if dynamo := sys.modules.get("torch._dynamo"):
            # Clients share the code of library modules, and no guard checks the options that compiled it.
            if dynamo.convert_frame.input_codes.seen:
                dynamo.reset()
            if dynamo.eval_frame._stance != dynamo.eval_frame.DynamoStance():
                torch.compiler.set_stance("default")
                dropped = True
        return dropped

    def leftover(self) -> str | None:
        # A thread of the pool keeps the floating-point mode that it was started under.
        if (threads := torch.get_num_threads()) > 1:
            bits = torch.ones(threads * _ELEMENTS_PER_THREAD, dtype=torch.int32, device="cpu")
            bits.view(torch.float32).mul_(2)  # The least denormal.
            if not bits.all():
                return "threads that flush denormals"
        return None


def _flags() -> Iterator[tuple[str, Setting]]:
    """Each pair of a setter in `torch._C` and a getter without arguments."""
    for setter in dir(_C):
        if match := _SETTER.fullmatch(setter):
            prefix, name = match.groups()
            getters = f"get_{name}", f"is_{name}", f"get_{name.removeprefix('sdp_use_')}_sdp_enabled"
            read = next(
                (getattr(_C, prefix + getter) for getter in getters if hasattr(_C, prefix + getter)), None
            )
            if read and _is_readable(read):
                yield f"torch._C.{setter}", Setting(read, partial(_write_flag, getattr(_C, setter)))


def _is_readable(read: Callable[[], Any]) -> bool:
    """A getter that warns is deprecated, and another has taken its place."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return bool(read() == read()) and not caught
        except (TypeError, RuntimeError):
            return False


def _write_flag(write: Callable[..., object], value: Any) -> None:
    write(*value) if type(value) is tuple else write(value)


def _overrides(config: Any) -> dict[str, Any]:
    """The options of a config module, such as Inductor's, that have been set."""
    found = {}
    for name, entry in config._config.items():
        value = entry.user_override
        if type(value) is ContextVar:
            value = value.get()
        if value is not _UNSET_SENTINEL:
            found[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    return found


def _override(config: Any, values: dict[str, Any]) -> None:
    for name in _overrides(config).keys() | values.keys():
        value = values.get(name, _UNSET_SENTINEL)
        setattr(config, name, copy.copy(value) if type(value) in (list, dict, set) else value)


def _has_saved_tensors_hooks() -> bool:
    """Older releases have no getter, but all refuse to disable hooks that are in force."""
    _C._autograd._saved_tensors_hooks_enable()
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in force"):
            return False
    except RuntimeError:
        return True


def _watch_users_libraries() -> weakref.WeakSet[torch.library.Library]:
    """From now on, gathers the libraries through which a user's code defines ops or replaces kernels."""
    libraries: weakref.WeakSet[torch.library.Library] = weakref.WeakSet()

    def new(cls: type[torch.library.Library], *_: Any, **__: Any) -> torch.library.Library:
        library = object.__new__(cls)
        if _is_on_a_users_behalf(sys._getframe(1)):
            libraries.add(library)
        return library

    torch.library.Library.__new__ = staticmethod(new)  # type: ignore[assignment]
    return libraries


def _is_on_a_users_behalf(frame: FrameType) -> bool:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("torch.library", "torch._library")
    ):
        frame = frame.f_back
    return frame.f_globals is vars(custom_ops) or not is_library(frame.f_code.co_filename)
