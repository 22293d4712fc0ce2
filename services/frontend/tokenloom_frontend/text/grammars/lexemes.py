"""Finds the terminals with which llguidance's lexer would lose part of a grammar's language.

GBNF has no lexer. llguidance's takes the longest match and never goes back, so a terminal is cut off wrongly
if it, or another that is tried at the same place, can go on with a character that may also follow it.
Terminals of one character are always safe, but far slower than long ones.
"""

import functools
import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_frontend.text.char_sets import CharSet, char_set, overlap
from tokenloom_frontend.text.grammars.gbnf_parser import Node

_MAX_POSITIONS = 20_000
_BEYOND_ASCII = (0x80, sys.maxunicode)


@dataclass
class _Ends:
    """Of a part of a grammar: whether it can be empty, and what it can start and end with."""

    nullable: bool
    first: frozenset[int] = frozenset()
    last: frozenset[int] = frozenset()


def _combine(node: Node, parts: list[_Ends], link: Callable[[frozenset[int], frozenset[int]], None]) -> _Ends:
    """Calls `link` with what can be followed by what. Any count above one is taken as no limit."""
    if node.kind == "choice":
        first, last = (
            frozenset().union(*(p.first for p in parts)),
            frozenset().union(*(p.last for p in parts)),
        )
        return _Ends(any(part.nullable for part in parts), first, last)
    whole = _Ends(True)
    for part in parts:
        link(whole.last, part.first)
        first = whole.first | part.first if whole.nullable else whole.first
        whole = _Ends(
            whole.nullable and part.nullable, first, whole.last | part.last if part.nullable else part.last
        )
    if node.kind == "repeat":
        if node.most != 1:
            link(whole.last, whole.first)
        whole.nullable |= not node.least
    return whole


class _Automaton:
    """A terminal's. Each state but the start, 0, is a place in it where a character has just been read."""

    def __init__(self, node: Node) -> None:
        self.chars: list[CharSet] = [()]
        self.next: list[set[int]] = [set()]
        self.ends = self._add(node)
        self.next[0] = set(self.ends.first)
        self.first_chars = char_set(span for state in self.ends.first for span in self.chars[state])

    def _add(self, node: Node) -> _Ends:
        if node.kind not in ("chars", "tokens"):
            return _combine(node, [self._add(child) for child in node.children], self._link)
        if len(self.chars) > _MAX_POSITIONS:
            raise TimeoutError
        self.chars.append(node.chars)
        self.next.append(set())
        place = frozenset([len(self.chars) - 1])
        return _Ends(False, place, place)

    def _link(self, sources: frozenset[int], targets: frozenset[int]) -> None:
        for source in sources:
            self.next[source] |= targets


class LexemeChecker:
    """Raises TimeoutError past its deadline, which is in the thread's CPU time."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._automaton = functools.cache(_Automaton)
        self._compare = functools.cache(self._run_side_by_side)

    def unsafe(self, root: Node, inner: list[Node], terminals: list[Node]) -> set[Node]:
        """The terminals that must be cut up. `inner` are the nodes above the terminals."""
        first, follow = self._neighbours(root, inner, terminals)
        automata = list(map(self._automaton, terminals))
        following = functools.cache(
            lambda at: _by_lead_byte([automata[each].first_chars for each in follow[at]])
        )
        # Two sets of terminals that the lexer may try at one place.
        waiting = [(first, first), *((each, each) for each in dict.fromkeys(follow))]
        seen, unsafe = set(waiting), set()
        while waiting:
            for one, other in itertools.product(*waiting.pop()):
                self._check_time()
                if not overlap(automata[one].first_chars, automata[other].first_chars):
                    continue
                for ending, going_on in ((one, other), (other, one)):
                    same_text, next_chars = self._compare(automata[ending], automata[going_on])
                    if overlap(next_chars, following(ending)):
                        unsafe.add(terminals[going_on])
                if same_text and (after := (follow[one], follow[other])) not in seen:
                    seen.add(after)
                    waiting.append(after)
        return unsafe

    def _neighbours(
        self, root: Node, inner: list[Node], terminals: list[Node]
    ) -> tuple[frozenset[int], list[frozenset[int]]]:
        """By their indexes: the terminals that can come first, and those that can follow each."""
        ends = {node: _Ends(False) for node in inner}
        for at, node in enumerate(terminals):
            ends[node] = _Ends(self._automaton(node).ends.nullable, frozenset([at]), frozenset([at]))
        follow: list[set[int]] = [set() for _ in terminals]

        def link(sources: frozenset[int], targets: frozenset[int]) -> None:
            self._check_time()
            for source in sources:
                follow[source] |= targets

        before = None
        while ends != before:
            before = dict(ends)
            for node in reversed(inner):
                ends[node] = _combine(node, [ends[child] for child in node.children], link)
        return ends[root].first, list(map(frozenset, follow))

    def _run_side_by_side(self, ending: _Automaton, going_on: _Automaton) -> tuple[bool, CharSet]:
        """Whether some text matches both, and what the second can read after the first has ended."""
        reached = [(0, 0)]
        seen = set(reached)
        for state, other in reached:
            self._check_time()
            for pair in itertools.product(ending.next[state], going_on.next[other]):
                if pair not in seen and overlap(ending.chars[pair[0]], going_on.chars[pair[1]]):
                    seen.add(pair)
                    reached.append(pair)
        there = {other for state, other in reached if state in ending.ends.last}
        chars = char_set(
            span for other in there for after in going_on.next[other] for span in going_on.chars[after]
        )
        return not there.isdisjoint(going_on.ends.last), chars

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError


def _by_lead_byte(sets: list[CharSet]) -> CharSet:
    """The lexer decides on one byte, which many characters beyond ASCII share."""
    ranges = [span for chars in sets for span in chars]
    return char_set(ranges + [_BEYOND_ASCII] * any(high >= _BEYOND_ASCII[0] for _, high in ranges))
