"""A store in a folder, which processes of one user on one host can share."""

import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenloom_executor.cache.tiers.store import Record, Store

# An eviction lists every file, so it leaves this share of the limit free.
_SLACK = 0.1
# A record, or one that was being written. No other file is counted or deleted.
_RECORD = re.compile(r"[0-9a-f]{64}\.kv(\.[0-9a-f]{16})?")
# FINGERPRINT/SPACE, with a record's digest or without. No such name can lead out of the folder.
_NAME = re.compile(r"\w+/\w+(/[0-9a-f]{64})?", re.ASCII)


class FolderStore(Store):
    """A file for each record. Its time of modification is its last use.

    The file `usage` counts the bytes, under a lock. Overwriting, deleting and dying only make it too high,
    and each eviction sets it right.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.location = str(folder)
        self._root, self._limit = folder / "tokenloom-kv", limit

    def ping(self) -> None:
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        status = self._root.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self._root} belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [self._path(name).exists() for name in names]

    def read(self, names: Sequence[str], limits: Sequence[int]) -> list[bytes | None]:
        return [self._read(name, limit) for name, limit in zip(names, limits, strict=True)]

    def write(self, records: Sequence[Record], seconds: float | None) -> None:
        # Someone may have deleted the folders to clear them.
        self.ping()
        for space in {self._path(record.name).parent for record in records}:
            for folder in (space.parent, space):
                folder.mkdir(0o700, exist_ok=True)
        sizes = [len(record.preamble) + len(record.payload) for record in records]
        # In a small folder, room for the whole batch would cost too much of what is there.
        if at_once := sum(sizes) <= self._limit * _SLACK:
            self.make_room(sum(sizes))
        for record, size in zip(records, sizes, strict=True):
            if not at_once:
                self.make_room(size)
            path = self._path(record.name)
            unfinished = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
            try:
                # No fsync: what a power cut leaves of a file fails its checksum.
                with open(unfinished, "xb", opener=_private) as file:
                    file.write(record.preamble)
                    file.write(record.payload)
                    file.flush()
                    # The file system's own clock is coarse, and lags behind the one that `touch` reads.
                    os.utime(file.fileno(), ns=(now := time.time_ns(), now))
                # Another process may be clearing the folder.
                with suppress(FileNotFoundError):
                    unfinished.replace(path)
            except OSError:
                unfinished.unlink(missing_ok=True)
                raise

    def touch(self, names: Sequence[str]) -> list[bool]:
        return [self._touch(name, now) for now, name in enumerate(names, time.time_ns())]

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def clear(self, space: str) -> None:
        for _, _, path in _records_in(self._root / _checked(space)):
            Path(path).unlink(missing_ok=True)

    def make_room(self, size: int) -> None:
        """Counts `size` more bytes, after any eviction that they need."""
        if size > self._limit:
            raise OSError(f"a record of {size} bytes exceeds --kv-store-megabytes")
        with self._usage() as usage:
            count = os.pread(usage, 8, 0)
            used = int.from_bytes(count, "little") if len(count) == 8 else None
            if used is None or used + size > self._limit:
                used = self._evict(int(self._limit * (1 - _SLACK)) - size)
            os.pwrite(usage, (used + size).to_bytes(8, "little"), 0)

    def _evict(self, target: int) -> int:
        spaces = filter(Path.is_dir, self._root.glob("*/*"))
        files = sorted((each for space in spaces for each in _records_in(space)), reverse=True)
        used = sum(size for _, size, _ in files)
        while files and used > target:
            _, size, path = files.pop()
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    @contextmanager
    def _usage(self) -> Iterator[int]:
        descriptor = _private(str(self._root / "usage"), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _read(self, name: str, limit: int) -> bytes | None:
        try:
            with self._path(name).open("rb") as file:
                return file.read(min(limit, os.fstat(file.fileno()).st_size))
        except FileNotFoundError:
            return None

    def _touch(self, name: str, now: int) -> bool:
        try:
            os.utime(self._path(name), ns=(now, now))
        except FileNotFoundError:
            return False
        return True

    def _path(self, name: str) -> Path:
        return self._root / f"{_checked(name)}.kv"


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} isn't a name in a store")
    return name


def _records_in(space: Path) -> Iterator[tuple[int, int, str]]:
    """Each one's last use, size and path. Another process may be deleting them."""
    with suppress(FileNotFoundError), os.scandir(space) as entries:
        for entry in entries:
            if _RECORD.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield status.st_mtime_ns, status.st_size, entry.path


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
