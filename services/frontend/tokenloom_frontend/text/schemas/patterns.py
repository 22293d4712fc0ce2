"""Rewrites a schema's `pattern` without look-ahead, which llguidance lacks."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

from tokenloom_frontend.text.char_sets import CharSet, as_regex, char_set, complement
from tokenloom_frontend.text.schemas import regex_terms as terms
from tokenloom_frontend.text.schemas.regex_terms import ANYTHING, EMPTY, RegexWriter, Term

_PIECES = re.compile(
    r"\\(?P<kind>[pP])\{(?P<property>[\w= ]+)\}|\\.|\(\?<(?![=!])|\(\?<?[=!]|[\[\]]", re.DOTALL
)
_ANCHORED = re.compile(r"(\^?)((?:\\.|\[(?:\\.|[^\]\\])*\]|[^\\\[^$|])*)(\$?)", re.DOTALL)
# As in JavaScript, whose regexes schemas use.
_LINE_ENDS = char_set([(10, 10), (13, 13), (0x2028, 0x2029)])
_SPACES = [
    (9, 13),
    (32, 32),
    (0xA0, 0xA0),
    (0x1680, 0x1680),
    (0x2000, 0x200A),
    (0x2028, 0x2029),
    (0x202F, 0x202F),
]
_CATEGORIES = {
    "DIGIT": char_set([(48, 57)]),
    "WORD": char_set([(48, 57), (65, 90), (95, 95), (97, 122)]),
    "SPACE": char_set([*_SPACES, (0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)]),
}

_Node = tuple[Any, Any]


def looks_around(pattern: str) -> bool:
    return any(
        not in_class and piece[0][-1] in "=!" and piece[0][0] == "(" for piece, in_class in _pieces(pattern)
    )


def whole_string_regexes(pattern: str, deadline: float) -> list[str]:
    """Regexes that a string must all match, from end to end. Raises ValueError."""
    if not looks_around(pattern) and (plain := _ANCHORED.fullmatch(pattern)):
        return [f"{'(?s:.*)' * (not plain[1])}(?:{plain[2]}){'(?s:.*)' * (not plain[3])}"]
    try:
        parsed = _parser.parse(_for_python(pattern), re.ASCII)
        if parsed.state.flags != re.ASCII:
            raise ValueError("sets a flag beside a look-ahead")
        nodes = list(parsed)
        # A pattern that anchors one of its branches is taken to mean them all.
        anchors = {str(value) for kind, value in _walk(nodes, looking=False) if kind is _parser.AT}
        term = _sequence(nodes, EMPTY if "AT_END" in anchors else ANYTHING, at_start=True)
        if "AT_BEGINNING" not in anchors:
            term = terms.then(ANYTHING, term)
        # An intersection is far cheaper in llguidance's hands.
        return sorted(map(RegexWriter(deadline).write, term[1] if term[0] == "both" else [term]))
    except (re.error, regex.error, OverflowError) as error:
        raise ValueError(f"isn't a valid regex: {error}") from None
    except RecursionError:
        raise terms.TooCostlyError from None


def _pieces(pattern: str) -> Iterator[tuple[re.Match[str], bool]]:
    in_class = False
    for piece in _PIECES.finditer(pattern):
        yield piece, in_class
        in_class = piece[0] == "[" or (in_class and piece[0] != "]")


def _for_python(pattern: str) -> str:
    parts, done = [], 0
    for piece, in_class in _pieces(pattern):
        text = "(?P<" if piece[0] == "(?<" and not in_class else piece[0]
        if piece["property"]:
            chars = _having(piece["property"])
            text = as_regex(chars if piece["kind"] == "p" else complement(chars))
            text = text.removeprefix("[").removesuffix("]") if in_class else text
        parts += [pattern[done : piece.start()], text]
        done = piece.end()
    return "".join([*parts, pattern[done:]])


@functools.lru_cache(maxsize=64)
def _having(name: str) -> CharSet:
    runs = regex.finditer(rf"\p{{{name}}}+", "".join(map(chr, range(sys.maxunicode + 1))))
    return char_set((run.start(), run.end() - 1) for run in runs)


def _walk(nodes: Sequence[_Node], looking: bool = True) -> Iterator[_Node]:
    """Every node. Those inside a look-ahead only if `looking`."""
    for kind, value in nodes:
        yield kind, value
        if kind is _parser.BRANCH:
            for branch in value[1]:
                yield from _walk(branch, looking)
        elif str(kind) in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT") or (looking and "ASSERT" in str(kind)):
            yield from _walk(value[-1], looking)


def _is_assertion(node: _Node) -> bool:
    return str(node[0]) in ("AT", "ASSERT", "ASSERT_NOT")


def _sequence(nodes: Sequence[_Node], rest: Term, at_start: bool) -> Term:
    """Matches the nodes and then `rest`, which a look-ahead sees too."""
    first_to_read = next((at for at, node in enumerate(nodes) if not _is_assertion(node)), len(nodes))
    for at, node in reversed(list(enumerate(nodes))):
        rest = _node(node, rest, at_start and at <= first_to_read)
    return rest


def _node(node: _Node, rest: Term, at_start: bool) -> Term:
    asserts = any(map(_is_assertion, _walk([node])))
    match str(node[0]), node[1]:
        case "AT", anchor if str(anchor) == "AT_END":
            return terms.both(EMPTY, rest)
        case "AT", anchor if str(anchor) == "AT_BEGINNING" and at_start:
            return rest
        case "ASSERT", (1, inner):
            return terms.both(_sequence(inner, ANYTHING, at_start), rest)
        case "ASSERT_NOT", (1, inner):
            return terms.both(terms.other_than(_sequence(inner, ANYTHING, at_start)), rest)
        case "SUBPATTERN", (_, 0, 0, inner):
            return _sequence(inner, rest, at_start)
        case "BRANCH", (_, branches) if asserts:
            return terms.either(*(_sequence(branch, rest, at_start) for branch in branches))
        case "BRANCH", (_, branches):
            return terms.then(terms.either(*(_sequence(branch, EMPTY, False) for branch in branches)), rest)
        case "MAX_REPEAT" | "MIN_REPEAT", (0, 1, inner) if asserts:
            return terms.either(_sequence(inner, rest, at_start), rest)
        case "MAX_REPEAT" | "MIN_REPEAT", (least, most, inner) if not asserts:
            most = None if most is _parser.MAXREPEAT else most
            return terms.then(terms.repeat(_sequence(inner, EMPTY, False), least, most), rest)
    return terms.then(("chars", _chars(node)), rest)


def _chars(node: _Node) -> CharSet:
    match str(node[0]), node[1]:
        case "LITERAL", code:
            return char_set([(code, code)])
        case "NOT_LITERAL", code:
            return complement(char_set([(code, code)]))
        case "RANGE", span:
            return char_set([span])
        case "ANY", _:
            return complement(_LINE_ENDS)
        case "CATEGORY", name:
            chars = _CATEGORIES[str(name).rpartition("_")[2]]
            return complement(chars) if "_NOT_" in str(name) else chars
        case "IN", items:
            negated = items[0][0] is _parser.NEGATE
            chars = char_set(span for item in items[negated:] for span in _chars(item))
            return complement(chars) if negated else chars
    raise ValueError("has a look-behind, a backreference, a boundary, a flag, or a look-ahead that repeats")
