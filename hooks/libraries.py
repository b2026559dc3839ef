"""Tells installed code, which every worker has a copy of, from a user's own, which is sent."""

from __future__ import annotations

import functools
import glob
import itertools
import os
import sysconfig
from pathlib import Path

SHIPPED = "__opscope_shipped__"
"""A global that marks a module as one that a client sent."""

_MOST_FILES_IN_A_PACKAGE = 500
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
OWN_FOLDERS = tuple(os.path.join(_ROOT, package, "") for package in ("broker", "client", "hooks", "worker"))
_STANDARD = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))
# As `pip install --target`, Spack and Nix lay packages out.
_INSTALLED = tuple(
    os.path.join(os.path.abspath(folder), "")
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if folder and glob.glob("*.dist-info", root_dir=folder)
)


def is_opscope(path: str) -> bool:
    return path.startswith(OWN_FOLDERS)


@functools.lru_cache(maxsize=4096)
def is_library(path: str) -> bool:
    """Whether a file or a folder belongs to Python, to opscope or to an installed package."""
    path = os.path.join(path, "")
    return (
        path.startswith(("<frozen", *_STANDARD, *_INSTALLED, *OWN_FOLDERS))
        or f"{os.sep}site-packages{os.sep}" in path
        or f"{os.sep}dist-packages{os.sep}" in path
    )


@functools.lru_cache(maxsize=4096)
def is_own(path: str) -> bool:
    """Whether a module is sent. A library that is installed for editing is told apart by its size."""
    if is_library(path) or not path.endswith(".py"):
        return False
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), Path(path).parents))
    return not (packages and _is_large(packages[-1]))


@functools.lru_cache(maxsize=256)
def _is_large(package: Path) -> bool:
    return any(itertools.islice(package.rglob("*.py"), _MOST_FILES_IN_A_PACKAGE, None))
