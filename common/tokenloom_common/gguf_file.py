"""The header of a GGUF file. Every count in it is checked against the file's size before it is used."""

import hashlib
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom_common.failures import StartupError
from tokenloom_common.gguf_names import gguf_parts

_SCALAR_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    # As torch would give it: the contiguous dimension comes last.
    shape: tuple[int, ...]
    ggml_type: int
    # The part that holds it, that part's size, and where in it the tensor starts.
    path: Path
    file_size: int
    offset: int


@dataclass(frozen=True)
class GgufFile:
    # The first part, if it is split.
    path: Path
    # Numbers, bools, strings and lists of them. Bytes that aren't UTF-8 are kept as surrogate escapes.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    # Of every part's header.
    digest: bytes


def read_gguf(path: Path) -> GgufFile:
    """A split file's other parts are found beside the first, by their names."""
    whole = _read_part(path)
    if (count := whole.metadata.get("split.count", 1)) in (0, 1):
        return whole
    names = gguf_parts(path.name)
    if len(names) != count:
        problem = f"split.count says that it is one of {count!r} parts"
        raise StartupError(
            f"{path}: {problem}, so its name must end like -00001-of-00002.gguf, with that count"
        )
    for number, name in enumerate(names):
        part = _read_part(path.with_name(name)) if number else whole
        if (found := (part.metadata.get("split.no"), part.metadata.get("split.count"))) != (number, count):
            raise StartupError(f"{part.path}: split.no and split.count are {found}, not {(number, count)}")
        if number:
            if twice := sorted(whole.tensors.keys() & part.tensors.keys()):
                raise StartupError(
                    f"{part.path}: tensor {twice[0]!r} is also in {whole.tensors[twice[0]].path.name}"
                )
            digest = hashlib.sha256(whole.digest + part.digest).digest()
            whole = replace(whole, tensors=whole.tensors | part.tensors, digest=digest)
    return whole


def _read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartupError(f"{path} isn't a GGUF file: it doesn't start with GGUF")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(data).read(path)
    except OSError as error:
        raise StartupError(f"{path} can't be read: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} can't be read as GGUF: {error}") from error


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._size = len(data)
        self._at = 4

    def read(self, path: Path) -> GgufFile:
        (version,) = self._numbers("I")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, and only little-endian 2 and 3 are supported")
        tensor_count, entry_count = self._numbers("Q", 2)
        self._need(24 * tensor_count + 13 * entry_count, f"{tensor_count} tensors and {entry_count} settings")
        metadata: dict[str, Any] = {}
        for _ in range(entry_count):
            key = self._new_name(metadata)
            (kind,) = self._numbers("I")
            metadata[key] = self._values(*self._numbers("IQ")) if kind == _ARRAY else self._values(kind, 1)[0]
        listed: dict[str, tuple[Any, ...]] = {}
        for _ in range(tensor_count):
            name = self._new_name(listed)
            (dimensions,) = self._numbers("I")
            if not 1 <= dimensions <= _MAX_DIMENSIONS:
                raise ValueError(f"tensor {name!r} claims {dimensions} dimensions")
            listed[name] = (self._numbers("Q", dimensions)[::-1], *self._numbers("IQ"))

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        tensors = {
            name: TensorInfo(shape, kind, path, self._size, start + at)
            for name, (shape, kind, at) in listed.items()
        }
        for name, tensor in tensors.items():
            if tensor.offset > self._size:
                raise ValueError(f"it is truncated: tensor {name!r} starts past its {self._size} bytes")
        return GgufFile(path, metadata, tensors, hashlib.sha256(self._data[: self._at]).digest())

    def _need(self, size: int, claim: str) -> None:
        if self._at + size > self._size:
            raise ValueError(f"its header claims {claim}, more than its {self._size} bytes hold")

    def _numbers(self, codes: str, count: int = 1) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{codes}") * count
        self._need(size, f"{count} numbers at byte {self._at}")
        self._at += size
        return struct.unpack_from(f"<{count}{codes}", self._data, self._at - size)

    def _string(self) -> str:
        start = self._at + _LENGTH.size
        end = start + (_LENGTH.unpack_from(self._data, self._at)[0] if start <= self._size else 0)
        if end > self._size:
            self._need(end - self._at, f"a string of {end - start} bytes at byte {self._at}")
        self._at = end
        return self._data[start:end].decode(errors="surrogateescape")

    def _new_name(self, taken: dict[str, Any]) -> str:
        name = self._string()
        if name in taken:
            raise ValueError(f"it lists {name[:100]!r} twice")
        return name

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            self._need(_LENGTH.size * count, f"{count} strings at byte {self._at}")
            return [self._string() for _ in range(count)]
        if kind not in _SCALAR_CODES:
            raise ValueError(f"a value before byte {self._at} has the unsupported type {kind}")
        return list(self._numbers(_SCALAR_CODES[kind], count))
