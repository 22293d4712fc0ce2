"""What all tokenizer back ends share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.text.limits import MAX_UNCUT_BYTES, check_count
from tokenloom_frontend.text.vocabulary.spellings import Part, Spellings

# Encoding takes some hundred bytes of memory for each character, so a long text goes in batches.
_BATCH_CHARS = 65_536
_BETWEEN_WORDS = re.compile(r" (?<=\w )\w")
_SPANS_WORDS = re.compile(r"[\w\ufffd] ")
# Other added tokens are words, or runs of spaces or of one sign.
_MARKER = re.compile(r"([^\w\s])(?!\1+$)\S+[^\w\s]")


class UnencodableError(Exception):
    """Says what is wrong with a text, in words that can follow the name of its field."""


class PairTemplate(NamedTuple):
    """The ids that a tokenizer puts around two texts."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    # How many ids before the second text the tokens of type 1 start. None if there are none.
    typed_separators: int | None = None


class Tokenizer(ABC):
    # What the tokenizer puts around every text: mostly a BOS, or nothing.
    leading_ids: Sequence[int] = ()
    trailing_ids: Sequence[int] = ()
    pair_template = PairTemplate()

    def __init__(
        self, pieces: list[bytes], special_ids: Mapping[str, int], added_ids: Mapping[str, int] = {}
    ) -> None:
        """A subclass calls this last, when it can encode."""
        self.pieces = pieces
        self.spellings = Spellings(special_ids)
        # Added tokens that aren't special, but look like markup.
        self.added_markers = {
            name: token_id for name, token_id in added_ids.items() if _MARKER.fullmatch(name)
        }
        # The tokens that only a chat template may write: the special ones, and the protected ones.
        self.structure = self.spellings
        self._protected: Spellings | None = None
        self._longest_piece = max(map(len, pieces))
        # WordPiece and Unigram drop spaces, so a text of any length may be few tokens.
        self._keeps_all_text = b"   " in self._spell("a   b")
        self.adds_space = self._spell("a") == b" a"
        self._dropped_at_cut = self._find_safe_cut()

    @abstractmethod
    def _encode(self, parts: Sequence[Part]) -> list[int]:
        """Adds no special tokens, and finds none in the text."""

    def _stop_finding(self, added_ids: Mapping[str, int]) -> None:
        """From now on, `_encode` takes these added tokens only as ids."""
        raise NotImplementedError

    def protect(self, added: Iterable[str]) -> None:
        """Makes it possible to keep these added tokens out of a text. Called once, before any request."""
        if ids := {name: self.added_markers[name] for name in added}:
            self._stop_finding(ids)
            self._protected, self.structure = Spellings(ids), Spellings(self.spellings.ids | ids)

    def encode(
        self, parts: Sequence[Part], field: str, token_limit: int | None = None, guarded: bool = False
    ) -> list[int]:
        """Gives up as soon as it is plain that more than `token_limit` ids would come.

        If `guarded`, a protected token that the text spells stays text.
        """
        if (protected := self._protected) and not guarded:
            parts = [
                part
                for each in parts
                for part in (protected.split(each) if isinstance(each, str) else [each])
            ]
        ids: list[int] = []
        for batch in self._batches(parts):
            chars = sum(len(part) if isinstance(part, str) else 1 for part in batch)
            long = chars > _BATCH_CHARS and self._keeps_all_text
            at_least = len(ids) + (chars // self._longest_piece if long else 0)
            if token_limit is not None and at_least > token_limit:
                problem = f"{field} has at least {at_least} tokens, and the limit is {token_limit}"
                raise RequestError("CONTEXT_OVERFLOW", problem, field=field, limit=token_limit)
            size = sum(len(part.encode()) for part in batch if isinstance(part, str))
            check_count(field, size, MAX_UNCUT_BYTES, "bytes with no space between words to cut at")
            try:
                ids += self._encode(batch)
            except UnencodableError as error:
                raise bad_field(field, str(error)) from None
        return ids

    def _spell(self, text: str) -> bytes:
        return b"".join(self.pieces[token_id] for token_id in self._encode([text]))

    def _find_safe_cut(self) -> int | None:
        """1 if a cut between words must drop the space, 0 if it must keep it, None if it changes ids."""
        if any(_SPANS_WORDS.search(piece.decode(errors="replace")) for piece in self.pieces):
            return None
        whole, first = self._encode(["a b"]), self._encode(["a"])
        return next((drop for drop in (0, 1) if first + self._encode([" b"[drop:]]) == whole), None)

    def _batches(self, parts: Sequence[Part]) -> Iterator[list[Part]]:
        batch: list[Part] = []
        chars = 0
        for part in parts:
            if isinstance(part, str) and self._dropped_at_cut is not None:
                start = 0
                while cut := _BETWEEN_WORDS.search(part, start + max(_BATCH_CHARS - chars, 1)):
                    yield [*batch, part[start : cut.start()]]
                    batch, chars, start = [], 0, cut.start() + self._dropped_at_cut
                part = part[start:]
                chars += len(part)
            batch.append(part)
        yield batch


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and what its files say beside it."""

    tokenizer: Tokenizer
    # The first ends a turn.
    eos_ids: list[int] = field(default_factory=list)
    # Template variables, such as bos_token.
    named_tokens: dict[str, str] = field(default_factory=dict)
    # Sources by name: "default", and perhaps "tool_use".
    templates: dict[str, str] = field(default_factory=dict)
    # How the checkpoint says that its output is parsed, if it does.
    response_template: Any = None
