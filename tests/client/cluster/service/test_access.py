import json
import os
import socket

import pytest

from opscope.client import Client
from opscope.client.cluster.service import access
from opscope.client.cluster.service.access import Listen


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSCOPE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize(
    ("text", "to_bind", "to_connect"),
    [
        ("127.0.0.1:78", "127.0.0.1:78", "127.0.0.1:78"),
        ("tcp://[::1]:78", "[::1]:78", "[::1]:78"),
        ("[::]:78", "[::]:78", f"{socket.gethostname()}:78"),
        ("*:*", "*:0", f"{socket.gethostname()}:0"),
    ],
)
def test_an_address_to_listen_on_is_read(text, to_bind, to_connect):
    listen = Listen.parse(text)
    assert (listen.to_bind(), listen.to_connect()) == (f"tcp://{to_bind}", f"tcp://{to_connect}")


@pytest.mark.parametrize("text", ["::1:78", "[::1]", "host", ":78", "host:65536"])
def test_an_address_that_is_incomplete_or_ambiguous_is_shown_how_to_be_written(text):
    with pytest.raises(ValueError, match=r"\[fd00::5\]:7800"):
        Listen.parse(text)


def test_a_client_reaches_a_broker_over_ipv6(cli, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    assert "tcp://[::1]:" in cli("broker", "--listen", "[::1]:0", "--detach").stdout
    try:
        cli("keys", "add", "ann")
        with Client(tmp_path / "ann.json") as client:
            assert client.workers() == []
    finally:
        cli("down")


def huge(path):
    os.truncate(path, 1 << 40)


def pipe(path):
    path.unlink()
    os.mkfifo(path)


def nested(path):
    path.write_text("[" * 50_000)


def wrong_types(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "role": [1], "secret_key": 5}))


@pytest.mark.parametrize("damage", [huge, pipe, nested, wrong_types])
def test_a_damaged_key_file_is_named_and_locks_no_other_key_out(home, tmp_path, damage, caplog):
    for name in ("ann", "bo"):
        access.admit(name, "client", "tcp://127.0.0.1:1", tmp_path / name)
    damage(home / "keys/admitted/ann.json")
    assert [key.name for key in access.keyring().entries()] == ["bo"]
    assert "ann.json is damaged" in caplog.text
    damage(home / "keys/broker.json")
    with pytest.raises(ValueError, match=r"broker\.json is damaged"):
        access.admit("cy", "client", "tcp://127.0.0.1:1", tmp_path / "cy")
    assert [key.name for key in access.keyring().entries()] == ["bo"]


def test_a_key_whose_secret_could_not_be_written_is_not_admitted(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"ann\.json"):
        access.admit("ann", "client", "tcp://127.0.0.1:1", tmp_path / "file/ann.json")
    assert not access.keyring().entries()


def test_commands_that_only_look_write_nothing(cli, home):
    assert [cli(*words).returncode for words in (["down"], ["keys", "list"])] == [0, 0]
    assert not home.exists()
