"""A batch's two files. The output is its only state: a line that is there has been answered."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from tokenloom_frontend.openai.exchange import json_line
from tokenloom_frontend.text.json_fields import parse_json

_ID_PREFIX = "batch_req_"
_LINE_START = f'{{"id":"{_ID_PREFIX}'.encode()

# A custom_id, or the number of a line that has none to go by.
LineKey = str | int | tuple[int]


class BatchStopped(Exception):
    """The batch can't go on. What it has written stays, so it can be run again."""


@dataclass(frozen=True)
class BatchLine:
    number: int
    # None if it has none, or an earlier line's.
    custom_id: str | int | None
    value: Any
    # Why it can't be run, if that is so.
    problem: str = ""

    @property
    def key(self) -> LineKey:
        return (self.number,) if self.custom_id is None else self.custom_id

    @property
    def id(self) -> str:
        """From its content, which shows whether an answer is of this line as it now stands."""
        content = json.dumps([self.key, self.value], sort_keys=True)
        return _ID_PREFIX + hashlib.sha256(content.encode()).hexdigest()[:32]


def read_lines(path: Path) -> Iterator[BatchLine]:
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    seen: dict[str | int, int] = {}
    # A byte that isn't text becomes a surrogate, which fails its line alone.
    with path.open(encoding=encoding, errors="surrogateescape") as texts:
        for number, text in enumerate(texts, 1):
            if text := text.strip().removeprefix("\ufeff"):
                yield _read_line(number, text, seen)


def _read_line(number: int, text: str, seen: dict[str | int, int]) -> BatchLine:
    try:
        # Python's own parser takes NaN and the like, so such a line's error can still have its id.
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return BatchLine(number, None, None, f"it isn't one JSON value: {error.msg} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return BatchLine(number, None, None, f"it can't be read as JSON: {error}")
    custom_id: Any = value.get("custom_id") if isinstance(value, dict) else None
    if type(custom_id) not in (str, int) or custom_id == "" or not _can_be_written(custom_id):
        return BatchLine(number, None, None, "it must be an object with a UTF-8 string as its custom_id")
    if (first := seen.setdefault(custom_id, number)) != number:
        return BatchLine(number, None, None, f"its custom_id {custom_id!r} is that of line {first}")
    try:
        return BatchLine(number, custom_id, parse_json(text))
    except UnicodeError:
        return BatchLine(number, custom_id, None, "it isn't UTF-8, or holds half of a surrogate pair")
    except ValueError as error:
        return BatchLine(number, custom_id, None, str(error))


def _can_be_written(value: object) -> bool:
    try:
        return bool(orjson.dumps(value))
    except TypeError:
        return False


class BatchOutput:
    def __init__(self, file: BinaryIO) -> None:
        """`file` is open to read and append. Takes it over from a run that may have been killed."""
        self._file = file
        self._ids: dict[LineKey, str] = {}
        self.failed = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchStopped(f"another batch is writing {file.name}") from None
        file.seek(0)
        data = b"\n"
        for number, data in enumerate(file, 1):
            if data.strip() and not self._recall(data):
                if data.endswith(b"\n") or not _LINE_START.startswith(data[: len(_LINE_START)]):
                    raise BatchStopped(
                        f"line {number} of {file.name} isn't a batch's answer: name another file"
                    )
                # The kill came in the middle of this line.
                file.truncate(file.tell() - len(data))
                return
        if not data.endswith(b"\n"):
            file.write(b"\n")

    def has(self, line: BatchLine) -> bool:
        if line.key in self._ids and self._ids[line.key] != line.id:
            raise BatchStopped(
                f"line {line.number} has changed since its answer was written: "
                f"delete that answer from {self._file.name}, or name another file"
            )
        return line.key in self._ids

    def write(self, line: BatchLine, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        record = {"id": line.id, "custom_id": line.custom_id, "line": line.number}
        self._file.write(json_line(record | {"response": response, "error": error}) + b"\n")
        self._file.flush()
        self.failed += error is not None

    def _recall(self, data: bytes) -> bool:
        try:
            record = json.loads(data)
            self._ids[BatchLine(record["line"], record["custom_id"], None).key] = record["id"]
            self.failed += record["error"] is not None
        except (ValueError, LookupError, TypeError):
            return False
        return True
