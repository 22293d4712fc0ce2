"""A record as a store holds it: a checksum, a header and the payload."""

import struct
import time
from hashlib import sha256

from xxhash import xxh3_128

# Part of every record's name too, so that two releases can share a store without overwriting each other.
# Raise it when the header changes, or the order of the bytes in a block or a state.
FORMAT_VERSION = 1

_MAGIC = b"TLKV"
# The magic, the version, the payload's length, and when it expires in Unix milliseconds, or 0.
_HEADER = struct.Struct("<4sIQQ")
_CHECKSUM_BYTES = 16
OVERHEAD = _CHECKSUM_BYTES + _HEADER.size


class DamagedRecord(ValueError):
    pass


def record_name(space: str, identity: str, key: bytes, group: int) -> str:
    return f"{space}/{sha256(f'{FORMAT_VERSION} {identity} {group} '.encode() + key).hexdigest()}"


def preamble(name: str, payload: memoryview, seconds: float | None = None) -> bytes:
    """What goes before the payload."""
    expires = 0 if seconds is None else int((time.time() + seconds) * 1000)
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(payload), expires)
    return _checksum(name, header, payload) + header


def payload_of(name: str, record: bytes) -> memoryview | None:
    """None if it has expired."""
    if len(record) < OVERHEAD:
        raise DamagedRecord(f"record {name} is cut short")
    header, payload = record[_CHECKSUM_BYTES:OVERHEAD], memoryview(record)[OVERHEAD:]
    magic, version, length, expires = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, FORMAT_VERSION):
        raise DamagedRecord(f"record {name} isn't of format {FORMAT_VERSION}")
    if length != len(payload):
        raise DamagedRecord(f"record {name} has the wrong length")
    if record[:_CHECKSUM_BYTES] != _checksum(name, header, payload):
        raise DamagedRecord(f"record {name} has the wrong checksum")
    return None if 0 < expires <= time.time() * 1000 else payload


def _checksum(name: str, header: bytes, payload: memoryview) -> bytes:
    """It covers the name, so that a record in another's place is damaged too."""
    checksum = xxh3_128(name.encode() + header)
    checksum.update(payload)
    return checksum.digest()
