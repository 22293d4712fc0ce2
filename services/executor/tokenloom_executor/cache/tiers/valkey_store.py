"""A store in a Valkey server, which a fleet can share. The server does the evicting."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import valkey

from tokenloom_executor.cache.tiers.store import Record, Store

_PREFIX = "tokenloom/"
_SCAN_KEYS = 4096


class ValkeyStore(Store):
    def __init__(self, location: str, timeout: float, **connection: Any) -> None:
        self.location = location
        self._client: Any = valkey.Valkey(
            socket_timeout=timeout, socket_connect_timeout=timeout, **connection
        )

    def ping(self) -> None:
        self._client.ping()

    def contains(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, self._pipeline(("EXISTS", _PREFIX + name) for name in names)))

    def read(self, names: Sequence[str], limits: Sequence[int]) -> list[bytes | None]:
        ranges = zip(names, limits, strict=True)
        records = self._pipeline(("GETRANGE", _PREFIX + name, 0, limit - 1) for name, limit in ranges)
        return [record or None for record in records]

    def write(self, records: Sequence[Record], seconds: float | None) -> None:
        expiry = () if seconds is None else ("EX", max(1, math.ceil(seconds)))
        self._pipeline(
            ("SET", _PREFIX + each.name, each.preamble + each.payload, *expiry) for each in records
        )

    def touch(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, self._pipeline(("TOUCH", _PREFIX + name) for name in names)))

    def delete(self, names: Sequence[str]) -> None:
        self._pipeline(("UNLINK", _PREFIX + name) for name in names)

    def clear(self, space: str) -> None:
        cursor = None
        while cursor != 0:
            cursor, keys = self._client.scan(cursor or 0, f"{_PREFIX}{space}/*", _SCAN_KEYS)
            if keys:
                self._client.unlink(*keys)

    def _pipeline(self, commands: Iterable[tuple[object, ...]]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        # The library's own error would quote the command, and so put KV in the log.
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        if error := next((reply for reply in replies if isinstance(reply, Exception)), None):
            raise error
        return replies
