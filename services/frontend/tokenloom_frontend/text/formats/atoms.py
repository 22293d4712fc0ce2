"""Cuts markers into atoms, the pieces that are never split: tokens, tags, words and single signs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenloom_frontend.text.formats.description import SLOTS
from tokenloom_frontend.text.vocabulary.spellings import longest_of

_TAG = rf"<[^<>\s{''.join(SLOTS)}]+>|\[/?[A-Z][A-Z_ ]+\]"
_PUNCTUATION = frozenset("{}[],:")


@dataclass(frozen=True)
class _Atom:
    text: str
    start: int
    end: int


class Atoms:
    """Comparisons ignore the whitespace between atoms, which templates vary freely."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        # The ids of the tokens that count as themselves, and never as their text.
        self.tokens = tokens
        self._tokens = re.compile(f"({longest_of(tokens)})")
        self._others = re.compile(rf"{_TAG}|\w+|\S")

    def runs(self, text: str) -> list[str]:
        """Tokens, and the stretches of text between them."""
        return [run for run in self._tokens.split(text) if run]

    def split(self, text: str) -> list[str]:
        return [atom.text for atom in self._atoms(text)]

    def chunks(self, text: str) -> list[str]:
        """Cuts wherever a model may add whitespace or leave it out."""
        chunks: list[str] = []
        joins, end = False, 0
        for atom in self._atoms(text):
            apart = self.is_tag(atom.text) or atom.text in _PUNCTUATION
            if joins and not apart and atom.start == end:
                chunks[-1] += atom.text
            else:
                chunks.append(atom.text)
            joins, end = not apart, atom.end
        return chunks

    def is_tag(self, atom: str) -> bool:
        return atom in self.tokens or re.fullmatch(_TAG, atom) is not None

    def has_token(self, text: str) -> bool:
        return self._tokens.search(text) is not None

    def same(self, text: str, other: str) -> bool:
        return self.split(text) == self.split(other)

    def shared_start(self, text: str, *others: str) -> str:
        """The start of `text` that all the others have too."""
        atoms = self._atoms(text)
        count = min(_matching([atom.text for atom in atoms], self.split(other)) for other in others)
        # Two different tags with a token inside start alike.
        count -= 0 < count < len(atoms) and atoms[count - 1].text == "<"
        return text[: atoms[count - 1].end] if count else ""

    def after_shared(self, text: str, other: str) -> str:
        return text[len(self.shared_start(text, other)) :]

    def before_shared(self, text: str, other: str) -> str:
        """`text` without the end that it shares with `other`, nor the whitespace before that end."""
        atoms = self._atoms(text)
        count = _matching([atom.text for atom in reversed(atoms)], self.split(other)[::-1])
        return text[: atoms[-count].start].rstrip() if count else text

    def without_start(self, text: str, start: str) -> str:
        """`text` itself, unless all of `start` is there."""
        shared = self.shared_start(text, start)
        return text[len(shared) :] if self.same(shared, start) else text

    def _atoms(self, text: str) -> list[_Atom]:
        atoms, at = [], 0
        for run in self.runs(text):
            if run in self.tokens:
                atoms.append(_Atom(run, at, at + len(run)))
            else:
                atoms += [_Atom(m[0], at + m.start(), at + m.end()) for m in self._others.finditer(run)]
            at += len(run)
        return atoms


def _matching(first: list[str], second: list[str]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
