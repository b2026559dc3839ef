"""Linux's unnamed files in memory.

Through the C library, because a Python that was built for an old one, as conda's is, lacks these names.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os

_CLOEXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_FIXED_SIZE = 2 | 4  # The seals against shrinking and growing.


def create(name: str) -> int:
    """A descriptor. Raises `OSError` on a system that has no such files."""
    function = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    descriptor: int = function(name.encode(), _CLOEXEC | _ALLOW_SEALING) if function else -1
    if descriptor < 0:
        number = ctypes.get_errno() if function else errno.ENOSYS
        raise OSError(number, os.strerror(number))
    return descriptor


def fix_size(descriptor: int, size: int) -> None:
    """Touching a mapped page past a file's end is a SIGBUS, so nobody may be able to shrink it."""
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _ADD_SEALS, _FIXED_SIZE)


def has_fixed_size(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, _GET_SEALS) & _FIXED_SIZE == _FIXED_SIZE
