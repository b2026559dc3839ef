"""Where the ranks of a gang meet, for `torch.distributed`."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opscope.hooks.recording.patch import Patch


@contextmanager
def as_rank(on_group: Callable[[], None]) -> Iterator[None]:
    if not torch.distributed.is_available():
        yield
        return

    def telling(join: Callable[[Any], None]) -> Callable[[Any], None]:
        def tell(group: Any) -> None:
            on_group()
            join(group)

        return tell

    with Patch(torch.distributed.distributed_c10d, "_update_default_pg", telling):
        yield
    if torch.distributed.is_initialized():  # As at a process's exit, so that no other rank waits for ever.
        torch.distributed.destroy_process_group()


def serve_rendezvous(listener: socket.socket) -> object:
    """Left to itself, a store listens on every interface. `init_process_group` shares this one's server."""
    if not torch.distributed.is_available():
        return None
    address, port = listener.getsockname()
    return torch._C._distributed_c10d.TCPStore(
        "127.0.0.1" if address == "0.0.0.0" else address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=os.dup(listener.fileno()),  # The store closes it.
    )
