"""The description of an output format. A marker is fixed text, as the template writes it, with slots."""

import json
from dataclasses import dataclass
from typing import Any

# Slots, as private-use characters. ANY is a short stretch that a model may add, and that we never write.
NAME, KEY, TYPE, ID, INDEX, ANY = SLOTS = tuple(map(chr, range(0xE000, 0xE006)))
_SHOWN = dict(zip(map(ord, SLOTS), ["NAME", "KEY", "TYPE", "ID", "INDEX", "..."], strict=True))
CDATA_OPENING, CDATA_CLOSING = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class Pairs:
    """Arguments as: first_key KEY opening VALUE closing next_key KEY opening VALUE closing ..."""

    first_key: str
    next_key: str
    opening: str
    # A tagged value is bare text up to `closing`. Otherwise it is a literal, with `quote` around strings.
    closing: str = ""
    quote: str = ""
    # Whether a tagged value may stand in a CDATA section, as in XML.
    cdata: bool = False
    # For each JSON type, the word in the TYPE slot.
    type_words: tuple[tuple[str, str], ...] = ()
    # How true, false and null are written.
    constants: tuple[str, str, str] = ("true", "false", "null")


@dataclass(frozen=True)
class CallFormat:
    """Calls as: opening NAME head ARGUMENTS between NAME head ARGUMENTS ... closing."""

    opening: str
    head: str
    between: str
    closing: str
    # None if the arguments are a JSON object.
    pairs: Pairs | None = None
    # If a whole call is a JSON object: the keys of its name and arguments, which may come in any order.
    keys: tuple[str, str] | None = None

    def write(self, calls: list[dict[str, Any]]) -> str:
        """For templates that can't write calls themselves."""
        written = []
        for index, call in enumerate(calls):
            slots = {
                ord(NAME): call["name"],
                ord(ID): f"call{index:05}",
                ord(INDEX): str(index),
                ord(ANY): "",
            }
            start = (self.between if index else self.opening) + NAME + self.head
            written += [start.translate(slots), self._write_arguments(call["arguments"])]
        return "".join(written) + self.closing

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if (pairs := self.pairs) is None:
            return json.dumps(arguments, ensure_ascii=False)
        written = []
        for index, (key, value) in enumerate(arguments.items()):
            bare = isinstance(value, str) and pairs.closing
            text = value if bare else json.dumps(value, ensure_ascii=False)
            written += [pairs.next_key if index else pairs.first_key, key, pairs.opening, text, pairs.closing]
        return "".join(written)

    def __str__(self) -> str:
        pairs = self.pairs
        value = pairs and f"{pairs.quote}VALUE{pairs.quote}{pairs.closing}"
        arguments = f"{pairs.first_key}KEY{pairs.opening}{value}" if pairs else "{...}"
        return f"{self.opening}NAME{self.head}{arguments}{self.closing}".translate(_SHOWN)


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # Whether the closing marker is also how every turn starts, so that a prompt that ends so closes nothing.
    starts_turns: bool = False


@dataclass(frozen=True)
class OutputFormat:
    # Each way in which a call may come. Grammars write the first.
    calls: tuple[CallFormat, ...] = ()
    # Whether the template takes back more than one call in a turn.
    parallel: bool = True
    reasoning: ReasoningFormat | None = None
    # Whether an answer may start with the closing marker of reasoning, and nothing before it.
    skips_reasoning: bool = False
    # What the model writes before its answer, and other markers that are no part of the text.
    answer_opening: str = ""
    silent: tuple[str, ...] = ()
    # Markers around reasoning that comes later than the start.
    afterthought: tuple[str, str] | None = None
    # Tokens that end a turn.
    turn_ends: tuple[str, ...] = ()
