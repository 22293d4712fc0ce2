"""Parses a request within the byte budget. Two bytes on the wire can take a hundred once they are parsed."""

import functools
from typing import NamedTuple, TypeVar, cast

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.core import limits
from tokenloom_frontend.core.budget import Holding
from tokenloom_frontend.core.workers import Workers
from tokenloom_frontend.text import limits as text_limits

Request = TypeVar("Request", bound=Message)

# Up to this size a request is parsed uncounted, and charged as if it were all ids.
_SMALL_BYTES = 16 << 10
_FIELD_BYTES = 128
# A parsed list grows by doubling, and keeps what it has outgrown.
_ID_BYTES = 8
_CONTINUED = bytes(range(128, 256))
# Lists whose own limits come long before that on all fields. The core checks them too, for every door.
_MOST_ENTRIES = {
    "tokenloom.v1.Chat.messages": text_limits.MAX_MESSAGES,
    "tokenloom.v1.Chat.tools": text_limits.MAX_TOOLS,
    "tokenloom.v1.ChatMessage.parts": limits.MAX_CHAT_ENTRIES,
    "tokenloom.v1.ChatMessage.tool_calls": limits.MAX_CHAT_ENTRIES,
    "tokenloom.v1.Stopping.strings": text_limits.MAX_STOP_STRINGS,
    "tokenloom.v1.ScoreRequest.continuations": limits.MAX_INPUTS,
    "tokenloom.v1.EmbedRequest.inputs": limits.MAX_INPUTS,
    "tokenloom.v1.RerankRequest.documents": limits.MAX_INPUTS,
}
_VARINT, _FIXED64, _DELIMITED, _START_GROUP, _END_GROUP, _FIXED32 = range(6)


async def decode(kind: type[Request], box: list[bytes], holding: Holding, workers: Workers) -> Request:
    """Empties `box`, which holds the only reference to the bytes. The request stays charged to `holding`."""
    size = len(box[0])
    try:
        if size <= _SMALL_BYTES:
            holding.grow(size * _ID_BYTES)
            return _parse(kind, box[0])
        descriptor = cast(Descriptor, kind.DESCRIPTOR)
        # Twice, since reading a string from a message copies it.
        holding.grow(2 * size)
        holding.grow(await workers.run(size, lambda: _WireCounter(box[0]).overhead(descriptor)))
        return await workers.run(size, lambda: _parse(kind, box[0]))
    finally:
        box.clear()


def parse_small(kind: type[Request], box: list[bytes]) -> Request:
    """For a caller that has no part of the budget."""
    text_limits.check_count("request", len(data := box.pop()), limits.MAX_PROBE_BYTES, "bytes")
    return _parse(kind, data)


def _damaged(kind: Descriptor) -> RequestError:
    return RequestError(
        "BAD_FIELD", f"the request isn't a valid {kind.name}, or one of its strings isn't UTF-8"
    )


def _parse(kind: type[Request], data: bytes) -> Request:
    try:
        request = kind.FromString(data)
    except DecodeError:
        raise _damaged(cast(Descriptor, kind.DESCRIPTOR)) from None
    # Parts of a request are nested in the link's messages. Deeply nested unknown fields could then pass
    # protobuf's depth limit, and end the link with everyone's work on it.
    request.DiscardUnknownFields()
    return request


class _Rule(NamedTuple):
    name: str
    repeated: bool
    most_entries: int
    inner: Descriptor | None
    holds_ids: bool


@functools.cache
def _rules(kind: Descriptor) -> dict[int, _Rule]:
    """By number, for the fields that need more than counting."""
    rules = {}
    for field in kind.fields:
        most, inner = _MOST_ENTRIES.get(field.full_name), field.message_type
        inner = None if inner is None or inner.GetOptions().map_entry else inner
        holds_ids = field.type in (field.TYPE_UINT32, field.TYPE_UINT64)
        if most or inner or holds_ids:
            rules[field.number] = _Rule(
                field.name, field.is_repeated, most or limits.MAX_FIELDS, inner, holds_ids
            )
    return rules


class _WireCounter:
    """Walks protobuf's wire format, builds nothing, and stops at the first limit. No request is recursive."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = self._fields = self._ids = 0

    def overhead(self, kind: Descriptor) -> int:
        """What the parsed request takes beyond its size on the wire."""
        try:
            self._walk(kind, len(self._data), "")
        except (IndexError, DecodeError):
            raise _damaged(kind) from None
        return self._fields * _FIELD_BYTES + self._ids * _ID_BYTES

    def _walk(self, kind: Descriptor, end: int, path: str) -> None:
        rules, entries = _rules(kind), dict.fromkeys(kind.fields_by_number, 0)
        while self._at < end:
            number, wire_type = divmod(self._varint(), 8)
            self._fields += 1
            if self._fields > limits.MAX_FIELDS:
                problem = f"brings the request to more than {limits.MAX_FIELDS} fields, the limit"
                raise bad_field(path.rstrip(".") or "request", problem)
            if wire_type == _DELIMITED:
                stop = self._varint() + self._at
                if stop > end:
                    raise DecodeError
                if rule := rules.get(number):
                    self._enter(rule, entries[number], stop, path + rule.name)
                    entries[number] += 1
                self._at = stop
            elif wire_type == _VARINT:
                self._varint()
            elif wire_type in (_FIXED32, _FIXED64):
                self._at += 4 if wire_type == _FIXED32 else 8
            elif wire_type not in (_START_GROUP, _END_GROUP):
                raise DecodeError

    def _enter(self, rule: _Rule, index: int, stop: int, path: str) -> None:
        if index >= rule.most_entries:
            raise bad_field(path, f"has more than {rule.most_entries} entries, the limit")
        if rule.holds_ids:
            self._ids += len(self._data[self._at : stop].translate(None, _CONTINUED))
            text_limits.check_count(path, self._ids, limits.MAX_IDS, "ids, with those before it")
        elif rule.inner is not None and self._at < stop:
            self._walk(rule.inner, stop, f"{path}[{index}]." if rule.repeated else f"{path}.")

    def _varint(self) -> int:
        if (value := self._data[self._at]) < 128:
            self._at += 1
            return value
        value = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._at]
            self._at += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise DecodeError
