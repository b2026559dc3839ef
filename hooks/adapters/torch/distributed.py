"""How the ranks of a `torch.distributed` job find each other, and which parameters they share."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from opscope.hooks.frameworks.distributed import Distributed, Membership, Parameter
from opscope.hooks.ranks import launched_rank
from opscope.hooks.recording.patch import AttributePatch, PatchSet

_DIST: Any = torch.distributed
_CONNECT_TIME = timedelta(seconds=10)

_listeners: list[Callable[[Membership], None]] = []


class TorchDistributed(Distributed):
    def serve_rendezvous(self, listener: socket.socket) -> object:
        """Left to itself, a store listens on every interface. `init_process_group` shares this one."""
        if not _DIST.is_available():
            return None
        address, port, *_ = listener.getsockname()
        return _DIST.TCPStore(
            "127.0.0.1" if address in ("0.0.0.0", "::") else address,
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=os.dup(listener.fileno()),  # The store closes it.
        )

    @contextmanager
    def watch_groups(self, on_join: Callable[[Membership], None]) -> Iterator[None]:
        if not _DIST.is_available():
            yield
            return
        if _DIST.is_initialized():
            on_join(_membership())
        _listeners.append(on_join)
        try:
            with _JOINING:
                yield
        finally:
            _listeners.remove(on_join)

    def end_groups(self) -> None:
        if _in_a_group():
            _DIST.destroy_process_group()

    def launcher(self) -> Membership | None:
        place = launched_rank()
        if not (place and _DIST.is_available() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"):
            return None
        store = _DIST.TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_CONNECT_TIME
        )
        return Membership(*place, _DIST.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store))

    def parameters(self, model: Any) -> Iterator[Parameter]:
        if not (isinstance(model, torch.nn.Module) and _in_a_group() and _DIST.get_world_size() > 1):
            return
        shared = {
            id(parameter): str(_DIST.get_process_group_ranks(module.process_group))
            for module in model.modules()
            if isinstance(module, torch.nn.parallel.DistributedDataParallel)
            for name, parameter in module.module.named_parameters()
            if name not in module.parameters_to_ignore
        }
        for name, parameter in model.named_parameters():
            yield Parameter(name, parameter, _replicas_on_a_mesh(parameter) or shared.get(id(parameter)))


def _in_a_group() -> bool:
    return bool(_DIST.is_available() and _DIST.is_initialized())


def _membership() -> Membership:
    return Membership(_DIST.get_rank(), _DIST.get_world_size(), _DIST.distributed_c10d._get_default_store())


def _telling(join: Callable[[Any], None]) -> Callable[[Any], None]:
    def tell(group: Any) -> None:
        join(group)
        for listener in list(_listeners) if group is not None else ():
            listener(_membership())

    return tell


def _replicas_on_a_mesh(tensor: Any) -> str | None:
    """The ranks that differ only along the axes on which a DTensor is replicated hold the same part of it."""
    if (mesh := getattr(tensor, "device_mesh", None)) is None:
        return None
    placed = zip(tensor.placements, mesh.get_coordinate() or (), strict=False)
    return f"{mesh.mesh.tolist()} {[at for placement, at in placed if not placement.is_replicate()]}"


_JOINING = PatchSet(lambda: [AttributePatch(_DIST.distributed_c10d, "_update_default_pg", _telling)])
ADAPTER = TorchDistributed()
