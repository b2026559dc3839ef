"""A worker as one rank of a gang: where the ranks meet, and the variables that torchrun would set."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from opscope.hooks.frameworks.distributed import Distributed, Membership, on_each_import

_LOOPBACK = "127.0.0.1"


class Rendezvous:
    """Rank 0 listens from the start, so no other process can take the port that the ranks are told."""

    used = False
    """Whether the job made a process group. Frameworks cache those, so the worker must not serve again."""

    def __init__(self, ticket: int, rank: int, hosts: list[str], endpoint: str) -> None:
        """`hosts` has each rank's host, and `endpoint` is where this worker reaches the broker."""
        self.ticket, self.rank = ticket, rank
        self._hosts = hosts
        self._broker = urlsplit(endpoint) if endpoint.startswith("tcp://") else None
        self._spans_hosts = len(set(hosts)) > 1
        self._listener: socket.socket | None = None
        self._servers: list[object] = []
        self.address, self.port = "", 0
        """An empty address stands for the broker's host, which each rank knows by a name of its own."""
        if rank == 0:
            self.address = self._outward_address() if self._spans_hosts else _LOOPBACK
            self._listener = _listen(self.address)
            self.port = self._listener.getsockname()[1]

    def variables(self, local_device: str) -> dict[str, str]:
        # The worker of an accelerator sees that one alone, so `set_device(LOCAL_RANK)` must name the first.
        nodes = self._hosts if local_device == "cpu" else [str(rank) for rank in range(len(self._hosts))]
        node, groups = nodes[self.rank], list(dict.fromkeys(nodes))
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": len(nodes),
            "LOCAL_RANK": nodes[: self.rank].count(node),
            "LOCAL_WORLD_SIZE": nodes.count(node),
            "GROUP_RANK": groups.index(node),
            "GROUP_WORLD_SIZE": len(groups),
            "ROLE_NAME": "default",
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": len(nodes),
            "MASTER_ADDR": self.address or (self._broker and self._broker.hostname) or _LOOPBACK,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_RUN_ID": f"opscope-{self.port}",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if not self._spans_hosts:
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        kept = {name: os.environ.get(name, value) for name, value in defaults.items()}
        return kept | {name: str(value) for name, value in variables.items()}

    def joined(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, each framework that is imported can make a process group."""
        return on_each_import(self._prepare)

    def close(self) -> None:
        self._servers.clear()
        if self._listener:
            self._listener.close()

    @contextlib.contextmanager
    def _prepare(self, distributed: Distributed) -> Iterator[None]:
        if self._listener:
            self._servers.append(distributed.serve_rendezvous(self._listener))
        with distributed.watch_groups(self._note_use):
            yield
        distributed.end_groups()  # Or a rank that has returned could keep the others waiting.

    def _note_use(self, _: Membership) -> None:
        self.used = True

    def _outward_address(self) -> str:
        """This host's address on the way to the broker. Connecting a datagram socket sends nothing."""
        if self._broker is None:
            return ""
        family, kind, _, _, broker = socket.getaddrinfo(
            self._broker.hostname, self._broker.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(broker)
            address: str = probe.getsockname()[0]
        return "" if ipaddress.ip_address(address).is_loopback else address


def _listen(address: str) -> socket.socket:
    """On any free port. With no address, on all of this host's, since ranks may come by IPv4 or IPv6."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
