"""What a store must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class Record(NamedTuple):
    name: str
    preamble: bytes
    payload: memoryview


class Store(ABC):
    """Bytes by name. A name is FINGERPRINT/SPACE/DIGEST. Any call may block or raise, on several threads."""

    # For logs, so with no password.
    location: str

    @abstractmethod
    def ping(self) -> None: ...

    @abstractmethod
    def contains(self, names: Sequence[str]) -> list[bool]: ...

    @abstractmethod
    def read(self, names: Sequence[str], limits: Sequence[int]) -> list[bytes | None]:
        """Reads no more of a record than its limit, whatever its size."""

    @abstractmethod
    def write(self, records: Sequence[Record], seconds: float | None) -> None:
        """They need not be kept for longer than `seconds`."""

    @abstractmethod
    def touch(self, names: Sequence[str]) -> list[bool]:
        """Marks them as used, the last most recently. Says which are there."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def clear(self, space: str) -> None:
        """Deletes every record in FINGERPRINT/SPACE."""
