import socket

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from opscope.broker import protocol
from opscope.broker.server import Broker
from opscope.broker.transport.address import Address, ipc_endpoint
from opscope.broker.transport.auth import Keyring
from opscope.broker.transport.connection import Lost, Rejected, shared_context
from opscope.client import Client, OpscopeError


@pytest.fixture
def keyring(tmp_path):
    return Keyring(tmp_path / "keys")


@pytest.fixture
def broker(start_broker, keyring):
    return start_broker("tcp://127.0.0.1:*", ipc_endpoint(), keyring=keyring)


@pytest.fixture
def file_for(broker, keyring, tmp_path):
    def write(name, role=None, server_key=keyring.server_key):
        pair = keyring.add(name, role) if role else map(bytes.decode, zmq.curve_keypair())
        Address(broker.address, server_key, *pair).save(tmp_path / name)
        return tmp_path / name

    return write


def test_a_local_client_and_a_remote_worker_share_one_broker(broker, file_for):
    _, worker = broker.host("cpu:0", address=file_for("rack", "worker"))
    client = broker.client(broker.endpoints[1])
    broker.submit(client, 1)
    worker.send((protocol.ACCEPT, worker.expect(protocol.OFFER)[1]))
    broker.echo(worker)
    assert client.expect(protocol.DONE)[3] == b"work"


def test_a_request_that_a_lost_host_never_accepted_is_placed_again(broker, file_for):
    lost = broker.host("cpu:0", address=file_for("rack", "worker"))
    _, spare = broker.host("cpu:1", address=broker.endpoints[1])
    client = broker.client(file_for("ann", "client"))
    broker.submit(client, 1)
    lost[1].expect(protocol.OFFER)
    lost[0].close()
    broker.echo(spare)
    assert client.expect(protocol.DONE)[2][0] == "cpu:1"


def test_an_unknown_key_is_told_so(file_for):
    with pytest.raises(OpscopeError, match="its key is not admitted") as caught:
        Client(file_for("stranger"))
    assert caught.value.exit_status == 2


def test_a_wrong_broker_key_is_told_so(broker, file_for):
    with pytest.raises(Lost, match="key may have changed"):
        broker.client(file_for("ann", "client", server_key=zmq.curve_keypair()[0].decode()))


def test_a_peer_without_keys_gets_no_answer(broker):
    with shared_context().socket(zmq.DEALER) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            plain.connect(broker.address)
            event = recv_monitor_message(monitor)["event"]
            plain.disable_monitor()
    assert event == zmq.EVENT_DISCONNECTED


def test_a_key_joins_only_in_its_own_role(broker, file_for):
    with pytest.raises(Rejected, match="'ann' is a client's, and cannot join as a worker"):
        broker.host("cpu:0", address=file_for("ann", "client"))
    with pytest.raises(Rejected, match="cannot join as a client"):
        broker.client(file_for("rack", "worker"))


def test_revoking_a_key_ends_its_connections_and_its_work(broker, keyring, file_for):
    broker.host("cpu:0", address=broker.endpoints[1])
    ann, bob = (broker.client(file_for(name, "client")) for name in ("ann", "bob"))
    broker.submit(ann, 1)
    broker.status(ann)
    keyring.revoke("ann")
    with pytest.raises(Rejected, match="'ann' has been revoked"):
        ann.expect(protocol.DONE)
    assert broker.status(bob)["counters"]["cancelled"] == 1


def test_tcp_without_keys_is_refused():
    with pytest.raises(ValueError, match="needs keys"):
        Broker(["tcp://127.0.0.1:*"])


def test_a_port_in_use_is_named(keyring):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="already in use"):
        Broker([f"tcp://127.0.0.1:{taken.getsockname()[1]}"], keyring)


def test_keys_last_and_only_their_owner_can_read_them(keyring, tmp_path):
    _, secret = keyring.add("ann", "client")
    again = Keyring(tmp_path / "keys")
    assert again.server_key == keyring.server_key
    assert [key[:2] for key in again.entries()] == [("ann", "client")]
    for path in [tmp_path / "keys", *(tmp_path / "keys").rglob("*")]:
        assert not path.stat().st_mode & 0o077
        assert path.is_dir() or secret not in path.read_text()


def test_a_damaged_key_file_locks_nobody_else_out(keyring, tmp_path):
    public, _ = keyring.add("ann", "client")
    (tmp_path / "keys/admitted/bob.json").write_text("[")
    assert keyring.find(public).name == "ann"


@pytest.mark.parametrize("name", ["../broker", "", ".hidden", "a b", "ann"])
def test_a_bad_or_used_name_is_refused(keyring, name):
    keyring.add("ann", "client")
    with pytest.raises(ValueError, match=r"cannot name a key|already a key"):
        keyring.add(name, "client")
