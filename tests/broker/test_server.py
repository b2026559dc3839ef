import re
import time
from pathlib import Path

import msgpack
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.broker import payload, protocol
from opscope.broker.limits import Limits
from opscope.broker.transport.connection import Lost, Rejected, shared_context

DEATH = {"cause": "died", "traceback": "", "signal": "", "exit_code": 1, "failed_starts": 0}


def failure(client):
    _, id, _, cause, message, _ = client.expect(protocol.FAILED)
    return id, cause, message


def test_a_wrong_protocol_version_is_named(start_broker):
    with shared_context().socket(zmq.DEALER) as socket:
        socket.connect(start_broker().address)
        socket.send(msgpack.packb((protocol.HELLO, 99, "client", {})))
        kind, reason, retry = msgpack.unpackb(socket.recv())
    assert (kind, retry) == (protocol.DISMISS, False)
    assert "version 99" in reason


@pytest.mark.parametrize(
    "frames",
    [
        [b""],
        [b"\xc1"],
        [b"\x91" * 3000],
        [b"\xdd\xff\xff\xff\xff"],
        [msgpack.packb((protocol.CANCEL, "one"))],
        [msgpack.packb((protocol.RESULT, 1, False, b""))],
        [msgpack.packb((protocol.CANCEL, 1)), b"extra"],
        [msgpack.packb((protocol.PASS, 1, b"")), b"one", b"two"],
        [msgpack.packb((protocol.SUBMIT, 1, "", "", float("nan"), False, 0, b""))],
        [msgpack.packb((protocol.SUBMIT, 1, "", "", 1.0, False, -5, b""))],
    ],
)
def test_a_malformed_message_hurts_only_its_sender(start_broker, frames):
    broker = start_broker()
    (_, worker), sender, other = broker.host("cpu:0"), broker.client(), broker.client()
    broker.submit(other, 1)
    sender.socket.send_multipart(frames)
    with pytest.raises(Rejected):
        sender.expect(protocol.DONE)
    broker.echo(worker)
    assert other.expect(protocol.DONE)[3] == b"work"


VALUES = {
    int: st.integers(0, 3) | st.integers(-(2**63), 2**64 - 1),
    str: st.sampled_from(["", "cpu:0", "client", "worker", "supervisor"]) | st.text(max_size=5),
    float: st.floats(),
    bool: st.booleans(),
    bytes: st.binary(max_size=5),
}
ANYTHING = st.recursive(st.one_of(st.none(), *VALUES.values()), st.lists, max_leaves=4)
NAMES = st.sampled_from([*DEATH, "id", "host", "devices", "killable", "supervisor", "device", "name"])
VALUES[dict] = st.just(DEATH) | st.dictionaries(NAMES, ANYTHING)
WELL_FORMED = st.one_of(
    st.tuples(st.just(role), st.tuples(st.just(kind), *map(VALUES.get, types[1:])).map(msgpack.packb))
    for role, signatures in {**protocol.FROM_ROLE, "stranger": protocol.FROM_STRANGER}.items()
    for kind, types in signatures.items()
)
NOISE = st.tuples(
    st.sampled_from([*protocol.FROM_ROLE, "stranger"]), st.binary() | ANYTHING.map(msgpack.packb)
)


def test_no_sequence_of_messages_stops_the_broker(start_broker, until):
    broker = start_broker()
    bystander = broker.client()

    @settings(max_examples=80)
    @given(st.lists(WELL_FORMED | WELL_FORMED | NOISE, min_size=3, max_size=15))
    def fuzz(messages):
        peers = dict(zip(("supervisor", "worker"), broker.host("cpu:0"), strict=True), client=broker.client())
        peers["client"].send((protocol.SUBMIT, 1, "", "cpu", 1.0, False, 0, b""))
        with shared_context().socket(zmq.DEALER) as stranger:
            stranger.connect(broker.address)
            for role, frame in messages:
                (stranger if role == "stranger" else peers[role].socket).send(frame)
        for peer in peers.values():
            peer.close()
        until(lambda: broker.status(bystander)["clients"] == 1)
        supervisor, worker = broker.host("cpu:1")
        broker.submit(bystander, 1, "cpu:1")
        broker.echo(worker)
        assert bystander.expect(protocol.DONE)[3] == b"work"
        supervisor.close()
        worker.close()

    fuzz()
    assert broker.thread.is_alive()


def test_a_client_cannot_cancel_or_read_the_request_of_another(start_broker):
    broker = start_broker()
    (_, worker), owner, other = broker.host("cpu:0"), broker.client(), broker.client()
    broker.submit(owner, 1)
    ticket = worker.expect(protocol.RUN)[1]
    for id in (1, ticket):
        other.send((protocol.CANCEL, id))
        other.send((protocol.PASS, id, b"forged"))
    assert "cancelled" not in broker.status(other)["counters"]
    worker.send((protocol.RESULT, ticket, False, b"secret"))
    assert owner.expect(protocol.DONE)[3] == b"secret"
    for bystander in (worker, other):
        assert {message[0] for message in iter(lambda b=bystander: b.receive(0), None)} <= {protocol.PING}


def test_a_worker_cannot_answer_twice_or_for_another(start_broker):
    broker = start_broker()
    (_, first, second), client = broker.host("cpu:0", "cpu:1"), broker.client()
    broker.submit(client, 1)
    ticket = first.expect(protocol.RUN)[1]
    for worker, answer in [(second, b"forged"), (first, b"true"), (first, b"again")]:
        worker.send((protocol.RESULT, ticket, False, answer))
    assert client.expect(protocol.DONE)[3] == b"true"
    assert broker.status(client)["counters"]["done"] == 1


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [
        ({"queued_requests": 2}, {}),
        ({"queued_bytes": 250}, {"size": 100}),
        ({"held_bytes": 250}, {"payload": bytes(100)}),
    ],
)
def test_a_full_queue_refuses_by_name_and_loses_nothing(start_broker, limit, sizes):
    broker = start_broker(limits=Limits(**limit))
    (_, worker), client = broker.host("cpu:0"), broker.client()
    for id in range(4):
        broker.submit(client, id, **sizes)
    id, cause, message = failure(client)
    assert (id, cause) == (3, "overloaded")
    assert f"OPSCOPE_MAX_{next(iter(limit)).upper()}" in message
    for id in range(3):
        broker.echo(worker)
        assert client.expect(protocol.DONE)[1] == id
    assert broker.status(client)["queued_bytes"] == 0


def test_a_size_past_its_limit_is_refused_by_name(start_broker):
    broker = start_broker(limits=Limits(header_bytes=4096))
    client = broker.client()
    broker.submit(client, 1, size=17 << 30)
    assert "OPSCOPE_MAX_REQUEST_BYTES" in failure(client)[2]
    broker.submit(client, 2, payload=bytes(5000))
    with pytest.raises(Rejected, match="OPSCOPE_MAX_HEADER_BYTES"):
        client.expect(protocol.DONE)


@pytest.mark.parametrize("value", ["16G", "-1", "0", ""])
def test_a_limit_that_is_no_whole_number_is_named(monkeypatch, value):
    monkeypatch.setenv("OPSCOPE_MAX_QUEUED_BYTES", value)
    with pytest.raises(ValueError, match="OPSCOPE_MAX_QUEUED_BYTES"):
        Limits.from_environment()


def test_a_client_that_sends_without_credit_is_dismissed(start_broker):
    broker = start_broker()
    _, client = broker.host("cpu:0"), broker.client()
    broker.submit(client, 1)
    for _ in range(5 * protocol.WINDOW_BYTES // protocol.CHUNK_BYTES):
        client.send((protocol.PASS, 1, b""), bytes(protocol.CHUNK_BYTES))
    with pytest.raises(Rejected, match="credit"):
        client.expect(protocol.DONE)


def test_a_client_far_behind_with_its_results_gets_no_device_until_it_reads(start_broker, until):
    broker = start_broker()
    (_, worker), slow, other = broker.host("cpu:0"), broker.client(), broker.client()
    for id in range(100):
        broker.submit(slow, id)
    while run := worker.receive(0.3):
        if run[0] == protocol.RUN:
            worker.send((protocol.RESULT, run[1], False, bytes(1_000_000)))
    assert 25 < (left := broker.status(other)["queued"]) < 40
    broker.submit(other, 1)
    broker.echo(worker)
    other.expect(protocol.DONE)
    until(lambda: slow.receive(0) is None)
    assert worker.expect(protocol.RUN)[3] == 100 - left


def test_a_request_waits_for_devices_that_are_expected(start_broker):
    pending_jobs = [1]
    broker = start_broker(expecting=lambda: bool(pending_jobs))
    client = broker.client()
    broker.submit(client, 1, "cuda")
    broker.submit(client, 2, "npu")
    assert broker.status(client)["queued"] == 2
    broker.echo(broker.host("cuda:3")[1])
    assert client.expect(protocol.DONE)[1] == 1
    pending_jobs.clear()
    assert failure(client) == (2, "no_device", "no device matches 'npu': the devices are host/cuda:3")


def test_a_card_takes_only_one_worker(start_broker):
    broker = start_broker()
    broker.host("cuda:0")
    with pytest.raises(Lost, match="host/cuda:0 already has a worker"):
        broker.host("cuda:0")
    broker.host("cuda:0", name="other")


def test_what_a_dying_worker_sent_arrives_before_the_news_of_its_death(start_broker):
    broker = start_broker()
    (supervisor, worker), client = broker.host("cpu:0"), broker.client()
    broker.submit(client, 1)
    ticket = worker.expect(protocol.RUN)[1]
    supervisor.send((protocol.EXITED, "cpu:0", 1, ticket, DEATH))
    worker.send((protocol.PASS, ticket, b"last record"))
    assert client.expect(protocol.PASS)[2] == b"last record"
    assert failure(client)[1] == "crashed"


def test_the_time_that_a_payload_travels_does_not_count_against_the_timeout(start_broker):
    broker = start_broker()
    (_, worker), client = broker.host("cpu:0"), broker.client()
    client.send((protocol.SUBMIT, 1, "", "", 0.3, False, 0, b""))
    ticket = worker.expect(protocol.RUN)[1]
    worker.send((protocol.CLOCK, ticket, False))
    time.sleep(0.45)
    assert broker.status(client)["workers"][0]["busy"]
    worker.send((protocol.CLOCK, ticket, True))
    assert failure(client)[1] == "deadline"


def test_the_manual_gives_every_kind_and_note_its_number():
    page = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
    documented = {name: int(number) for number, name in re.findall(r"(?m)^\| (\d+) `(\w+)`", page)}
    known = vars(protocol) | vars(payload)
    assert documented == {name: known[name] for name in documented}
    assert len(documented) == protocol.LAST + 1 + payload.STREAM + 1
