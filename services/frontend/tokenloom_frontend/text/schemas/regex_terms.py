"""Regular expressions with intersection and complement, and the way back to a plain regex."""

import functools
import itertools
import time
from collections.abc import Iterable
from typing import Any

from tokenloom_frontend.text.char_sets import EVERY_CHAR, CharSet, as_regex, char_set

# A kind, then its operands: chars, then, either, both, not or repeat.
Term = tuple[Any, ...]
EMPTY: Term = ("empty",)
NOTHING: Term = ("chars", ())
ANYTHING: Term = ("repeat", ("chars", EVERY_CHAR), 0, None)
_MAX_REGEX_CHARS = 100_000


class TooCostlyError(ValueError):
    def __init__(self) -> None:
        super().__init__("is too costly to enforce")


def then(first: Term, second: Term) -> Term:
    if NOTHING in (first, second):
        return NOTHING
    if EMPTY in (first, second):
        return first if second == EMPTY else second
    return ("then", first[1], then(first[2], second)) if first[0] == "then" else ("then", first, second)


def either(*terms: Term) -> Term:
    options = _flatten("either", terms)
    sets = {each for each in options if each[0] == "chars"}
    merged = ("chars", char_set(span for each in sets for span in each[1]))
    options = (options - sets | {merged}) - {NOTHING}
    return ANYTHING if ANYTHING in options else _joined("either", options, NOTHING)


def both(*terms: Term) -> Term:
    parts = _flatten("both", terms) - {ANYTHING}
    if EMPTY in parts:
        return EMPTY if all(map(_takes_empty, parts)) else NOTHING
    return NOTHING if NOTHING in parts else _joined("both", parts, ANYTHING)


def other_than(term: Term) -> Term:
    return {NOTHING: ANYTHING, ANYTHING: NOTHING}.get(term, ("not", term))


def repeat(term: Term, least: int, most: int | None) -> Term:
    return EMPTY if most == 0 or (term == NOTHING and not least) else ("repeat", term, least, most)


def _flatten(kind: str, terms: Iterable[Term]) -> set[Term]:
    return {inner for term in terms for inner in (term[1] if term[0] == kind else [term])}


def _joined(kind: str, terms: set[Term], neutral: Term) -> Term:
    return (kind, frozenset(terms)) if len(terms) > 1 else next(iter(terms), neutral)


def _takes_empty(term: Term) -> bool:
    match term:
        case ("then", first, second):
            return _takes_empty(first) and _takes_empty(second)
        case ("either" | "both" as kind, terms):
            return (any if kind == "either" else all)(map(_takes_empty, terms))
        case ("not", inner):
            return not _takes_empty(inner)
        case ("repeat", inner, least, _):
            return not least or _takes_empty(inner)
    return term == EMPTY


def _char_sets(term: Term) -> set[CharSet]:
    if term[0] == "chars":
        return {term[1]}
    inner = (
        term[1] if term[0] in ("either", "both") else [each for each in term[1:] if isinstance(each, tuple)]
    )
    return set().union(*map(_char_sets, inner))


class RegexWriter:
    """Raises TooCostlyError past its deadline, which is in the thread's CPU time."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._after = functools.cache(self._derivative)

    def write(self, term: Term) -> str:
        self._check_time()
        match term:
            case ("chars", chars):
                return as_regex(chars)
            case ("then", first, second):
                return _sized(self.write(first) + self.write(second))
            case ("either", terms):
                return _sized(f"(?:{'|'.join(sorted(map(self.write, terms)))})")
            case ("repeat", inner, least, most):
                return f"(?:{self.write(inner)}){{{least},{'' if most is None else most}}}"
            case ("both" | "not", _):
                return self._from_automaton(*self._automaton(term))
        return ""

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TooCostlyError

    def _derivative(self, term: Term, char: int) -> Term:
        """What may follow the character."""
        self._check_time()
        match term:
            case ("chars", chars):
                return EMPTY if any(low <= char <= high for low, high in chars) else NOTHING
            case ("then", first, second):
                skipping = self._after(second, char) if _takes_empty(first) else NOTHING
                return either(then(self._after(first, char), second), skipping)
            case ("either" | "both" as kind, terms):
                return (either if kind == "either" else both)(*(self._after(each, char) for each in terms))
            case ("not", inner):
                return other_than(self._after(inner, char))
            case ("repeat", inner, least, most):
                return then(self._after(inner, char), repeat(inner, max(least - 1, 0), most and most - 1))
        return NOTHING

    def _automaton(self, start: Term) -> tuple[list[dict[int, CharSet]], list[bool]]:
        """Each state's steps by their target, and whether it accepts. The first is the start."""
        sets = sorted(_char_sets(start) | {EVERY_CHAR})
        cuts = sorted({edge for chars in sets for low, high in chars for edge in (low, high + 1)})
        # Characters that every set treats alike.
        classes: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for low, end in itertools.pairwise(cuts):
            self._check_time()
            membership = tuple(any(a <= low <= b for a, b in chars) for chars in sets)
            classes.setdefault(membership, []).append((low, end - 1))
        states, numbers, steps = [start], {start: 0}, []
        for state in states:
            targets: dict[int, list[tuple[int, int]]] = {}
            for ranges in filter(char_set, classes.values()):
                if (target := self._after(state, ranges[0][0])) != NOTHING:
                    if target not in numbers:
                        numbers[target] = len(states)
                        states.append(target)
                    targets.setdefault(numbers[target], []).extend(ranges)
            steps.append({target: char_set(ranges) for target, ranges in targets.items()})
        return steps, list(map(_takes_empty, states))

    def _from_automaton(self, steps: list[dict[int, CharSet]], accepts: list[bool]) -> str:
        """Takes out one state after another, the least connected first."""
        start, end = -1, -2
        out = {state: {to: as_regex(chars) for to, chars in each.items()} for state, each in enumerate(steps)}
        out[start] = {0: ""}
        into: dict[int, set[int]] = {state: set() for state in (*out, end)}
        for state in itertools.compress(range(len(steps)), accepts):
            out[state][end] = ""
        for state, targets in out.items():
            for target in targets:
                into[target].add(state)
        left = list(reversed(range(len(steps))))
        while left:
            self._check_time()
            left.remove(
                state := min(left, key=lambda each: len(into[each] - {each}) * len(out[each].keys() - {each}))
            )
            targets = out.pop(state)
            loop = f"(?:{targets.pop(state)})*" if state in targets else ""
            for target in targets:
                into[target].discard(state)
            for source in into.pop(state) - {state}:
                way_in = out[source].pop(state)
                for target, way_out in targets.items():
                    way, known = way_in + loop + way_out, out[source].get(target)
                    out[source][target] = _sized(way if known is None else f"(?:{known}|{way})")
                    into[target].add(source)
        return out[start].get(end, as_regex(()))


def _sized(regex: str) -> str:
    if len(regex) > _MAX_REGEX_CHARS:
        raise TooCostlyError
    return regex
