"""The C heap, which keeps freed memory that lies between live blocks."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_free_memory() -> None:
    """Gives it back to the system. Only glibc has a call for that."""
    if _TRIM:
        _TRIM(0)
