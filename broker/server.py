"""The broker's loop: it reads each message, checks it against its sender's role, and hands it on.

Clients, workers and supervisors share one ROUTER socket, so the loop waits in `recv` and needs no poller.
"""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import zmq

from opscope.broker import protocol
from opscope.broker.gangs.dispatch import GangDispatch
from opscope.broker.hosts import Hosts, NotYet
from opscope.broker.limits import Limits
from opscope.broker.peers import Peer
from opscope.broker.protocol import ProtocolError
from opscope.broker.transport.auth import Key, Keyring
from opscope.broker.transport.listener import Listener
from opscope.broker.transport.sender import has_died, process_of, public_key_of

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.05, 0.2
# A ROUTER learns that a peer has gone only by sending to it.
_PING_SECONDS, _IDLE_PING_SECONDS = 0.4, 0.9
_PING_BYTES = 2 << 20
_UNREAD_BYTES = 64 << 20  # A client that is this far behind gets no device until it has caught up.
_QUEUE_SHOWN = 20
_MOST_DISMISSED = 4096
_MORE = int(zmq.SNDMORE)

log = logging.getLogger("opscope.broker")


class Broker:
    """Binds `endpoints` at once, and serves them from `serve()` until `stop()`.

    A request that matches no device waits during the first `grace` seconds, and while `expecting()`.
    """

    def __init__(
        self,
        endpoints: Sequence[str],
        keyring: Keyring | None = None,
        limits: Limits | None = None,
        grace: float = 5.0,
        expecting: Callable[[], bool] = lambda: False,
    ) -> None:
        self._limits = limits or Limits.from_environment()
        self._keyring = keyring
        self._listener = Listener(endpoints, keyring, self._limits)
        self.endpoints = self._listener.endpoints
        self._socket = self._listener.socket
        self._recv = self._socket.recv
        self._pack = msgpack.Packer().pack
        self._peers: dict[bytes, Peer] = {}
        self._unreachable: list[Peer] = []
        self._numbers = itertools.count(1)
        self._stopping = False
        self._pinged_at = 0.0
        self._dismissed: OrderedDict[bytes, None] = OrderedDict()
        grace_ends = time.monotonic() + grace
        # Tickets start from the clock, so that a supervisor can tell those of an earlier broker.
        dispatch = self._dispatch = GangDispatch(
            self._send, self._limits, lambda: time.monotonic() < grace_ends or expecting(), time.time_ns()
        )
        self._hosts = Hosts(dispatch, lambda peer, reason: self._dismiss(peer, reason, retry=True))
        self._handlers: dict[int, Callable[..., object]] = {
            protocol.BYE: self._drop,
            protocol.PONG: self._pong,
            protocol.ECHO: lambda peer, number: self._send(peer, (protocol.ECHO, number)),
            protocol.PASS: self._pass,
            protocol.STATUS: self._tell_status,
            protocol.SUBMIT: dispatch.submit,
            protocol.GANG: dispatch.submit_gang,
            protocol.CANCEL: dispatch.cancel,
            protocol.RELEASE: dispatch.forget,
            protocol.ACCEPT: dispatch.accept,
            protocol.ENLISTED: dispatch.enlisted,
            protocol.CLOCK: dispatch.clock,
            protocol.STALLED: dispatch.stalled,
            protocol.RESULT: dispatch.result,
            protocol.EXITED: self._hosts.exited,
            protocol.LEAVING: self._hosts.leaving,
        }

    def serve(self) -> None:
        dispatch, next_tick, dozing = self._dispatch, 0.0, True
        self._socket.rcvtimeo = 0
        try:
            while not self._stopping:
                heard = self._read_one()
                if dozing or dispatch.now >= next_tick:
                    self._tick()
                    next_tick, dozing = dispatch.now + _TICK_SECONDS * 0.9, dispatch.idle and not heard
                    self._socket.rcvtimeo = int(1000 * (_IDLE_TICK_SECONDS if dozing else _TICK_SECONDS))
                dispatch.settle()
            for peer in self._peers.values():
                self._send(peer, (protocol.DISMISS, "the broker has stopped", True))
        finally:
            self._listener.close()

    def stop(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self._stopping = True

    def status(self) -> dict[str, Any]:
        """Only for the thread that serves. Others use `ask_status`."""
        dispatch = self._dispatch
        return {
            "pid": os.getpid(),
            "workers": [device.status(dispatch.now) for device in dispatch.devices],
            "queued": dispatch.rotation.waiting,
            "queued_bytes": dispatch.queued_bytes,
            "queue": [r.status(dispatch.now) for r in itertools.islice(dispatch.rotation, _QUEUE_SHOWN)],
            "clients": sum(peer.role == "client" for peer in self._peers.values()),
            "counters": dict(dispatch.counters),
            "limits": self._limits._asdict(),
        }

    def _read_one(self) -> bool:
        """Says whether a message came."""
        recv = self._recv
        try:
            route = recv()
        except zmq.Again:
            self._dispatch.now = time.monotonic()
            return False
        self._dispatch.now = time.monotonic()
        frame = recv(0, False)
        data = self._read_rest() if frame.more else None
        if (peer := self._peers.get(route)) is None:
            if route in self._dismissed:  # Answers to it would pile up unread.
                return True
        elif self._keyring and public_key_of(frame) != (peer.key.public_key if peer.key else ""):
            self._drop(peer)  # Someone else has its routing id, so it has gone.
            return True
        try:
            if len(frame) > self._limits.header_bytes:
                raise ProtocolError(f"it sent a header past {self._limits.describe('header_bytes')}")
            if peer is None:
                self._greet(route, frame)
                return True
            message = protocol.parse(frame.bytes, peer.signatures)
            kind, message[0] = message[0], peer
            if data is None:
                self._handlers[kind](*message)
            elif kind == protocol.PASS and 0 < len(data) <= protocol.CHUNK_BYTES:
                self._handlers[kind](*message, data)
            else:
                raise ProtocolError("it sent frames that do not belong to its message")
        except ProtocolError as error:
            retry = isinstance(error, NotYet)
            log.log(logging.DEBUG if retry else logging.WARNING, "dismissed a peer: %s", error)
            self._dismiss(peer or Peer(route, 0, None, "", {}), str(error), retry)
        return True

    def _read_rest(self) -> Any:
        """A message's second frame. If there are further ones, it gives an empty one, which is refused."""
        data = last = self._recv(0, False)
        while last.more:
            last = self._recv(0, False)
        return data if data is last else b""

    def _pass(self, peer: Peer, number: int, note: bytes, data: Any = None) -> None:
        if peer.role == "client":
            self._dispatch.pass_to_worker(peer, number, note, data)
        else:
            self._dispatch.pass_to_client(peer, number, note, data)

    def _greet(self, route: bytes, frame: zmq.Frame) -> None:
        try:
            _, version, role, details = protocol.parse(frame.bytes, protocol.FROM_STRANGER)
        except ProtocolError:
            raise NotYet("it did not begin with HELLO") from None
        if version != protocol.VERSION:
            raise ProtocolError(
                f"it speaks protocol version {version}, and the broker version {protocol.VERSION}; "
                "install the same opscope on both"
            )
        if role not in protocol.FROM_ROLE:
            raise ProtocolError("it named no known role")
        peer = Peer(route, next(self._numbers), self._key(frame, role), role, protocol.FROM_ROLE[role])
        peer.read_at = self._dispatch.now
        device = self._hosts.add_worker(peer, details) if role == "worker" else None
        if role == "supervisor":
            self._hosts.add_supervisor(peer, details)
        elif role == "client":
            peer.name = peer.key.name if peer.key else protocol.fields(details, name=str)[0][:64]
            peer.process = process_of(frame)
        self._peers[route] = peer
        self._send(peer, (protocol.WELCOME, self._limits._asdict(), next(self._dispatch.tickets)))
        if device:
            self._hosts.start(device)

    def _key(self, frame: zmq.Frame, role: str) -> Key | None:
        if not self._keyring or not (public_key := public_key_of(frame)):
            return None
        if (key := self._keyring.find(public_key)) is None:
            raise ProtocolError("its key has been revoked")
        needed = "client" if role == "client" else "worker"
        if key.role != needed:
            raise ProtocolError(f"the key {key.name!r} is a {key.role}'s, and cannot join as a {needed}")
        return key

    def _tell_status(self, peer: Peer, id: int) -> None:
        self._send(peer, (protocol.STATUS, id, self.status()))

    def _send(self, peer: Peer, message: tuple[Any, ...], data: Any = None) -> bool:
        if peer.gone:
            return False
        header, socket = self._pack(message), self._socket
        try:
            socket.send(peer.route, _MORE)
        except zmq.ZMQError:
            # It is dropped at the next tick, so that no caller finds the state changed under it.
            peer.gone = True
            self._unreachable.append(peer)
            return False
        if data is None:
            socket.send(header)
            peer.sent += len(header)
        else:
            socket.send(header, _MORE)
            socket.send(data, copy=False)
            peer.sent += len(header) + len(data)
        if peer.sent - peer.pinged > _PING_BYTES:
            self._ping(peer)
        return True

    def _ping(self, peer: Peer) -> None:
        unread = peer.sent - peer.read
        if unread > _UNREAD_BYTES and peer.role == "client":
            self._dispatch.rotation.pause(peer)
        peer.pinged = peer.sent
        # Zero asks for no answer, which lets a peer that is not behind sleep on.
        self._send(peer, (protocol.PING, peer.sent if unread > _PING_BYTES else 0))

    def _pong(self, peer: Peer, read: int) -> None:
        peer.read, peer.read_at = min(read, peer.sent), self._dispatch.now
        if peer.sent - peer.read <= _UNREAD_BYTES:
            self._dispatch.resume(peer)

    def _tick(self) -> None:
        dispatch = self._dispatch
        if dispatch.now - self._pinged_at >= (_IDLE_PING_SECONDS if dispatch.idle else _PING_SECONDS):
            self._pinged_at = dispatch.now
            self._check_on_peers()
        while self._unreachable:
            self._drop(self._unreachable.pop())
        self._hosts.tick()
        dispatch.tick()

    def _check_on_peers(self) -> None:
        keys = {peer.key for peer in self._peers.values() if peer.key}
        revoked = {key for key in keys if self._keyring and not self._keyring.admits(key)}
        for peer in list(self._peers.values()):
            if peer.key and peer.key in revoked:
                self._dismiss(peer, f"the key {peer.key.name!r} has been revoked")
            elif peer.process and has_died(peer.process):  # Its forked children may keep its socket open.
                self._dismiss(peer, "its process has ended", retry=True)
            elif peer.sent - peer.read <= _UNREAD_BYTES:
                peer.read_at = self._dispatch.now
            elif self._dispatch.now - peer.read_at > self._limits.stall_seconds:
                for request in list(peer.requests.values()):
                    self._dispatch.fail_stalled(request)
                self._dismiss(peer, "it stopped reading", retry=True)
            self._ping(peer)

    def _dismiss(self, peer: Peer, reason: str, retry: bool = False) -> None:
        self._send(peer, (protocol.DISMISS, reason, retry))
        self._dismissed[peer.route] = None
        if len(self._dismissed) > _MOST_DISMISSED:
            self._dismissed.popitem(last=False)
        self._drop(peer)

    def _drop(self, peer: Peer) -> None:
        if self._peers.get(peer.route) is not peer:
            return
        del self._peers[peer.route]
        peer.gone = True
        if peer.role == "worker":
            self._hosts.lose_worker(peer)
        elif peer.role == "supervisor":
            self._hosts.lose_supervisor(peer)
        else:
            self._dispatch.rotation.pause(peer)  # Or a device that one of them frees would take the next.
            for id in list(peer.requests):
                self._dispatch.cancel(peer, id)
            self._dispatch.resume(peer)
            self._dispatch.forget(peer)
