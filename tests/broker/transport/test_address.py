import resource
import tempfile
from pathlib import Path

import pytest

from opscope.broker.server import Broker
from opscope.broker.transport.address import Address, ipc_endpoint, resolve

FIXTURE = Path(__file__).parents[2] / "fixtures" / "connection-v1.json"


def test_version_1_is_read_and_written_unchanged_and_owner_only(tmp_path):
    address = resolve(FIXTURE)
    assert address == Address("tcp://127.0.0.1:7411", *(f"{n:040}" for n in (1, 2, 3)))
    address.save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == FIXTURE.read_text()
    assert (tmp_path / "copy.json").stat().st_mode & 0o777 == 0o600
    assert address.secret_key not in repr(address)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "file").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert resolve(tmp_path / "file") == resolve(FIXTURE)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"version": 1', '"version": 2', "it has version 2"),
        ("{", "[", "not JSON"),
        ("tcp://", "", "does not start with"),
        ("003", "", "keys is missing or damaged"),
    ],
)
def test_a_damaged_file_names_the_cause(tmp_path, old, new, reason):
    (tmp_path / "file").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=reason):
        resolve(tmp_path / "file")


@pytest.mark.parametrize(
    ("address", "reason"), [("tcp://127.0.0.1:7411", "needs keys"), ("nowhere.json", "no connection file")]
)
def test_an_address_that_cannot_work_says_what_to_give(address, reason):
    with pytest.raises(ValueError, match=reason):
        resolve(address)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match="1,099,511,627,776 bytes"):
        resolve(tmp_path / "file")


def test_a_write_that_fails_names_the_file_and_leaves_the_old_one(tmp_path):
    Address("ipc:///old").save(path := tmp_path / "file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            Address("ipc:///new").save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(path)
    assert (resolve(path).endpoint, list(tmp_path.iterdir())) == ("ipc:///old", [path])


def test_a_long_tmpdir_still_gives_a_socket(start_broker, tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    broker = start_broker(ipc_endpoint())
    assert broker.status(broker.client())["clients"] == 1
    with pytest.raises(ValueError, match="longer than"):
        Broker([f"ipc://{folder}/broker"])


def test_a_second_broker_does_not_steal_the_socket(start_broker):
    broker = start_broker(ipc_endpoint())
    with pytest.raises(OSError, match="in use"):
        Broker([broker.address])
    assert broker.status(broker.client())["clients"] == 1


def test_a_socket_that_others_could_reach_is_refused():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        with pytest.raises(ValueError, match="others can enter"):
            Broker([f"ipc://{folder}/broker"])
