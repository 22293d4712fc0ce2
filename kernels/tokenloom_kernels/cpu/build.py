"""Compiles every operation, or loads it from the user's cache folder."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba

from .native import OPERATIONS, OPTIONS, SIGNATURE, Operation


@cache
def build() -> dict[Operation, Any]:
    """Each operation's Numba cfunc."""
    with caching(cache_folder(Path(__file__).parent)) as cached:
        return {each: numba.cfunc(SIGNATURE, cache=cached, **OPTIONS)(each) for each in OPERATIONS}


def cache_folder(package: Path) -> Path:
    """Named after all the source, since Numba only notices a change to an operation's own file."""
    digest = hashlib.sha256(numba.__version__.encode())
    for source in sorted([*package.glob("*.py"), *package.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache, "tokenloom", "cpu", digest.hexdigest()[:16])


@contextmanager
def caching(folder: Path) -> Iterator[bool]:
    """Points Numba at the folder, and says whether it can be used."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Of executors that start together, one compiles and the rest load its work.
            fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX)
        except OSError:
            usable = False
        else:
            usable = True
            stack.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)
            numba.config.CACHE_DIR = str(folder)
        yield usable
