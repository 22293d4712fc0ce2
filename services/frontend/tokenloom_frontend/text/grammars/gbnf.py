"""From GBNF to a Lark grammar of the same language, with terminals as long as that allows."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from tokenloom_frontend.text.char_sets import as_regex
from tokenloom_frontend.text.grammars.gbnf_parser import Node, parse_gbnf
from tokenloom_frontend.text.grammars.lexemes import LexemeChecker
from tokenloom_frontend.text.limits import MAX_CONVERSION_SECONDS


def lark_from_gbnf(source: str, tokens: Mapping[str, int]) -> str:
    """Raises ValueError, in words that can follow the name of the field."""
    deadline = time.thread_time() + MAX_CONVERSION_SECONDS
    try:
        rules = {
            name: _without_tail_recursion(name, body) for name, body in parse_gbnf(source, tokens).items()
        }
    except RecursionError:
        raise ValueError("is too costly: it is nested too deeply") from None
    for body in rules.values():
        for node in list(_below(body, lambda node: node.kind == "rule")):
            if node.kind == "rule":
                node.children = [rules[node.text]]
    root = rules["root"]
    regular = _regular_nodes(root)
    return _write(root, _terminals(root, regular, deadline))


def _without_tail_recursion(name: str, body: Node) -> Node:
    """`a ::= x a | y` is `x* y`, which can be a terminal."""

    def split(node: Node) -> tuple[list[Node], list[Node]]:
        """What can come before the rule's own name at the end, and the ways to do without it."""
        if node.kind == "rule" and node.text == name:
            return [Node("sequence")], []
        if node.kind == "choice" or (node.kind == "repeat" and (node.least, node.most) == (0, 1)):
            parts = [*map(split, node.children), ([], [Node("sequence")] * (node.kind == "repeat"))]
            loops, exits = ([each for part in parts for each in part[side]] for side in (0, 1))
        elif node.kind == "sequence" and node.children:
            *start, last = node.children
            loops, exits = (
                [Node("sequence", [*start, Node("choice", ends)])] if ends else [] for ends in split(last)
            )
        else:
            return [], [node]
        return (loops, exits) if loops else ([], [node])

    loops, exits = split(body)
    if not (loops and exits):
        return body
    return Node("sequence", [Node("repeat", [Node("choice", loops)]), Node("choice", exits)])


def _below(root: Node, stops_at: Callable[[Node], bool]) -> Iterator[Node]:
    """Each node once, the root first."""
    nodes, seen = [root], {root}
    for node in nodes:
        yield node
        for child in () if stops_at(node) else node.children:
            if child not in seen:
                seen.add(child)
                nodes.append(child)


def _regular_nodes(root: Node) -> set[Node]:
    """Those that lead to no recursion and no token. Each run of them in any other sequence becomes one."""
    nodes = list(_below(root, lambda _: False))
    parents: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for child in node.children:
            parents[child].append(node)
    unknown = {node: len(node.children) for node in nodes}
    found = [node for node in nodes if not node.children and node.kind != "tokens"]
    for node in found:
        for parent in parents[node]:
            unknown[parent] -= 1
            if not unknown[parent]:
                found.append(parent)
    regular = set(found)
    for node in nodes:
        if node.kind == "sequence" and node not in regular:
            runs = [
                (is_regular, list(run))
                for is_regular, run in itertools.groupby(node.children, regular.__contains__)
            ]
            node.children = []
            for is_regular, run in runs:
                if is_regular and len(run) > 1:
                    regular.update(run := [Node("sequence", run)])
                node.children += run
    return regular


def _terminals(root: Node, regular: set[Node], deadline: float) -> set[Node]:
    """Starts with the longest, and cuts up those that are unsafe until none is."""
    if root in regular:
        return {root}
    checker, whole = LexemeChecker(deadline), set(regular)
    with contextlib.suppress(TimeoutError, RecursionError):
        while True:
            nodes = list(_below(root, whole.__contains__))
            inner = [node for node in nodes if node not in whole and node.kind != "tokens"]
            terminals = [node for node in nodes if node in whole or node.kind == "tokens"]
            if not (unsafe := checker.unsafe(root, inner, terminals)):
                return whole
            whole -= unsafe
    return {node for node in regular if node.kind == "chars"}


def _write(root: Node, terminals: set[Node]) -> str:
    """A node is written as a rule, or as a terminal inside another, or both."""
    names: dict[tuple[Node, bool], str] = {}
    waiting: list[tuple[Node, bool]] = []

    def symbol(node: Node, in_terminal: bool) -> str:
        if node.kind in ("chars", "tokens"):
            return node.text or f"/{as_regex(node.chars)}/"
        if (key := (node, in_terminal or node in terminals)) not in names:
            names[key] = f"{'TEXT' if key[1] else 'rule'}_{len(names)}"
            waiting.append(key)
        return names[key]

    lines = [f"start: {symbol(root, False)}"]
    for node, in_terminal in waiting:
        if in_terminal and node.kind == "sequence" and {child.kind for child in node.children} == {"chars"}:
            body = f"/{''.join(as_regex(child.chars) for child in node.children)}/"
        else:
            body = (" | " if node.kind == "choice" else " ").join(
                symbol(child, in_terminal) for child in node.children
            )
        count = f"{{{node.least},{node.most or ''}}}" if node.kind == "repeat" else ""
        lines.append(f"{names[node, in_terminal]}: {body + count or chr(34) * 2}")
    return "\n".join(lines)
