"""The SHA-256 of a model's file, without reading it at every start."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from tokenloom_common.failures import StartupError
from tokenloom_common.logs import progress_lines

SHA256 = re.compile("[0-9a-f]{64}")
# A smaller file is hashed in milliseconds.
MIN_REMEMBERED_BYTES = 16 << 20


def stamp(path: Path) -> str:
    """Changes when the file does. A copy can keep the time of modification, but not the inode's."""
    try:
        status = path.stat()
    except OSError as error:
        raise StartupError(f"{path} can't be read: {error.strerror}") from error
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def file_hash(path: Path) -> str:
    # The hub's cache links to a large file by its hash.
    if path.is_symlink() and (blob := path.readlink()).parent.name == "blobs" and SHA256.fullmatch(blob.name):
        return blob.name
    if path.stat().st_size < MIN_REMEMBERED_BYTES:
        return _read_hash(path)
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    note = Path(user_cache, "tokenloom", "hashes", hashlib.sha256(bytes(path.resolve())).hexdigest())
    current = stamp(path)
    with contextlib.suppress(OSError, ValueError):
        noted, _, digest = note.read_text().rpartition(" ")
        if noted == current and SHA256.fullmatch(digest):
            return digest
    with progress_lines("hashing weights", file=str(path)):
        digest = _read_hash(path)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{current} {digest}")
    return digest


def _read_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
