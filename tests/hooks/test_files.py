import os
import resource
import stat
import subprocess
import sys

import pytest

from opscope.hooks.files import check_writable, replacing, write_text


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    return path


def test_a_file_keeps_its_links_and_its_permissions(old, tmp_path):
    old.chmod(0o660)
    (tmp_path / "link").symlink_to(old.name)
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (old.read_text(), stat.S_IMODE(old.stat().st_mode)) == ("new", 0o660)


def test_a_new_file_follows_the_umask_unless_it_is_given_a_mode(old, tmp_path):
    write_text(tmp_path / "plain", "")
    write_text(tmp_path / "secret", "", 0o600)
    assert (tmp_path / "plain").stat().st_mode == old.stat().st_mode
    assert stat.S_IMODE((tmp_path / "secret").stat().st_mode) == 0o600


def test_an_interrupted_write_leaves_the_old_file_and_no_other(old, tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(old) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_write_with_no_room_names_the_file_and_leaves_the_old_one(old, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            write_text(old, "x" * 100)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(old)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    check_writable(tmp_path / "pipe")  # With no reader yet, opening it would block.
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(tmp_path / "pipe", "new")
        assert reader.read() == "new"
    assert (tmp_path / "pipe").is_fifo()


def test_a_redirected_stdout_keeps_what_comes_before_and_after(old):
    code = "from opscope.hooks.files import write_text; write_text('/dev/stdout', ' new'); print(' last')"
    with old.open("r+") as output:
        output.seek(3)
        subprocess.run([sys.executable, "-c", code], stdout=output, check=True)
    assert old.read_text() == "old new last\n"


@pytest.mark.parametrize("name", ["missing/report.json", ".", "loop", "report.json/inside"])
def test_a_path_that_cannot_be_written_is_named_before_the_work(old, tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError) as caught:
        check_writable(tmp_path / name)
    assert caught.value.filename == str(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 2
