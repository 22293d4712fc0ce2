"""Compiles every operation, or loads it from the user's cache folder."""

import fcntl
import hashlib
import inspect
import os
import re
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numba

from .native import OPERATIONS, OPTIONS, SIGNATURE, Operation

_RELATIVE_IMPORT = re.compile(r"^from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def build() -> dict[Operation, Any]:
    """The Numba cfunc of each operation, but for the variants."""
    return {each: function_of(each) for each in OPERATIONS}


@cache
def function_of(operation: Operation) -> Any:
    return load(operation, cache_folder(Path(inspect.getfile(operation))) / operation.__name__)


def cache_folder(module: Path) -> Path:
    """Named after all that the module imports, since Numba only notices a change to its own file."""
    digest = hashlib.sha256(numba.__version__.encode())
    for source in sorted(_with_imports(module, set())):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache, "tokenloom", "cpu", digest.hexdigest()[:16])


def load(operation: Operation, folder: Path) -> Any:
    """A cache that is damaged is made again. One that can't be written is done without."""
    try:
        return _load_cached(operation, folder)
    except OSError:
        return numba.cfunc(SIGNATURE, **OPTIONS)(operation)


def _load_cached(operation: Operation, folder: Path) -> Any:
    code, seal = folder / "code", folder / "sha256"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock, ExitStack() as stack:
        # Of executors that start together, one compiles and the rest load its work.
        fcntl.flock(lock, fcntl.LOCK_EX)
        # LLVM aborts the process on damaged code, so it must never see any.
        if code.exists() and not (seal.exists() and seal.read_bytes() == _checksum(code)):
            shutil.rmtree(code)
        # Or Numba would fall back to writing beside the source.
        code.mkdir(exist_ok=True)
        stack.callback(setattr, numba.config, "CACHE_DIR", numba.config.CACHE_DIR)
        numba.config.CACHE_DIR = str(code)
        function = numba.cfunc(SIGNATURE, cache=True, **OPTIONS)(operation)
        if not function.cache_hits:
            seal.write_bytes(_checksum(code))
        return function


def _checksum(folder: Path) -> bytes:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest().encode()


def _with_imports(module: Path, found: set[Path]) -> set[Path]:
    if module not in found and module.exists():
        found.add(module)
        for dots, name, members in _RELATIVE_IMPORT.findall(module.read_text()):
            base = module.parents[len(dots) - 1].joinpath(*name.split("."))
            for path in [base, *(base / member for member in re.findall(r"\w+", members))]:
                _with_imports(path.with_suffix(".py"), found)
    return found
