"""Users' files. One that is written is either the old one or a whole new one, whatever happens meanwhile."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import re
import secrets
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

FilePath = str | os.PathLike[str]

_LARGEST_JSON = 512 << 20
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_STANDARD_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


@contextlib.contextmanager
def replacing(path: FilePath, mode: int | None = None) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` if the block ends well. An OSError names `path`.

    A link is followed, and stays. The file keeps its permissions unless `mode` is given. A pipe, a device or
    `/dev/stdout` has no old content to lose, and is written directly.
    """
    draft = _draft_name(path)
    with naming(path, draft):
        if is_stream(path):
            with open_stream(path) as stream:
                yield stream
            return
        try:
            with create_like(path, draft, mode) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # A network disk may say only now that it is full.
            os.replace(draft, os.path.realpath(path))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)


def write_text(path: FilePath, text: str, mode: int | None = None) -> None:
    """As `replacing`, for a text, which is written as UTF-8."""
    with replacing(path, mode) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_writable(path: FilePath) -> None:
    """Raises the OSError that `replacing` would, before any work is spent. It changes nothing."""
    if not is_stream(path):
        with naming(path, draft := _draft_name(path)):
            create_like(path, draft).close()
            os.unlink(draft)


def create_like(path: FilePath, draft: str, mode: int | None = None) -> BinaryIO:
    """Creates `draft` with the permissions of `path`, which it is to replace and which must be writable."""
    old = os.stat(path) if os.path.lexists(os.path.realpath(path)) else None
    if old and stat.S_ISDIR(old.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if old and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if old and mode is None:
        mode = stat.S_IMODE(old.st_mode)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
    with contextlib.suppress(OSError):  # Some file systems have no modes, and only root gives files away.
        if mode is not None:
            os.fchmod(descriptor, mode)  # The umask may have taken bits off.
        if old:
            os.fchown(descriptor, old.st_uid, old.st_gid)
    return open(descriptor, "wb")


def read_json(path: FilePath) -> Any:
    """Raises ValueError, with the path and the cause, for a file that is damaged or too large."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size <= _LARGEST_JSON:
                data = file.read(_LARGEST_JSON + 1)  # A pipe has no size.
                if len(data) <= _LARGEST_JSON:
                    return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error})") from None
    except MemoryError:
        raise ValueError(f"{path} is too large for the memory") from None
    raise ValueError(f"{path} is larger than {_LARGEST_JSON >> 20} MiB, the limit for a JSON file")


def has_content(path: FilePath) -> bool:
    """Whether replacing `path` would lose anything."""
    return not is_stream(path) and os.path.isfile(path) and os.path.getsize(path) > 0


def partial_name(path: FilePath) -> str:
    """An unused name beside `path`, such as `run.partial.json`, for the output of a run that is not whole."""
    stem, suffix = os.path.splitext(path)
    names = (f"{stem}.partial{number if number > 1 else ''}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def is_stream(path: FilePath) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which cannot be replaced or read back."""
    if _descriptor_of(path) is not None:
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def open_stream(path: FilePath) -> BinaryIO:
    # Opened again by name, a redirected stdout would be emptied, and then written from two offsets.
    descriptor = _descriptor_of(path)
    return open(path if descriptor is None else os.dup(descriptor), "wb")


@contextlib.contextmanager
def naming(path: FilePath, draft: str | None = None) -> Iterator[None]:
    """Makes the block's OSError name `path`. That of a failed write names no file, or only the `draft`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, draft):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _descriptor_of(path: FilePath) -> int | None:
    name = os.path.abspath(path)
    match = _DESCRIPTOR.fullmatch(_STANDARD_STREAMS.get(name, name))
    return int(match[1]) if match else None


def _draft_name(path: FilePath) -> str:
    return os.path.join(os.path.dirname(os.path.realpath(path)), f".opscope-{secrets.token_hex(6)}.tmp")
