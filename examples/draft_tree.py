"""Greedy decoding that checks a tree of guesses in one masked pass, and keeps the branch that was right.

The guesses are what followed the last token earlier in the text.

Usage: python examples/draft_tree.py HOST:PORT [PROMPT]
"""

import sys
from itertools import groupby

import tokenloom

Path = tuple[int, ...]


def draft(text: list[int], branches: int = 3, depth: int = 4) -> list[Path]:
    """The tree's nodes, parents first. A node is the tokens from the root, which is the text's last."""
    starts = [index for index in range(len(text) - 1) if text[index] == text[-1]][-branches:]
    paths = [tuple(text[start : start + 1 + size]) for start in starts for size in range(1, depth + 1)]
    return list(dict.fromkeys([(text[-1],), *paths]))


def mask(node: Path, tree: list[Path], context_length: int) -> list[int]:
    """Run lengths that show a node the context, its ancestors and itself."""
    seen = [True] * context_length + [node[: len(other)] == other for other in tree[: tree.index(node) + 1]]
    return [len(list(run)) for _, run in groupby(seen)]


def decode(session: tokenloom.Session, prompt: list[int], length: int) -> tuple[list[int], int]:
    """The tokens, and how many passes they took."""
    passes = 0
    with session.context(prompt) as context:
        while len(context) < len(prompt) + length:
            tree = draft(context.tokens)
            context.roll_back(1)
            start = len(context)
            results = context.forward(
                [node[-1] for node in tree],
                [{"row": row, "sample": {"temperature": 0}} for row in range(len(tree))],
                positions=[start + len(node) - 1 for node in tree],
                mask=[mask(node, tree, start) for node in tree],
            )
            passes += 1
            node, slots = tree[0], []
            while node in tree:
                slots.append(start + tree.index(node))
                node = (*node, results[tree.index(node)].sample.token_id)
            context.keep(start, slots)
            context.fill(node[-1:])
        return context.tokens[len(prompt) :][:length], passes


if __name__ == "__main__":
    with tokenloom.Client(sys.argv[1]) as client, client.session() as session:
        text = sys.argv[2] if len(sys.argv) > 2 else "one red fish, one blue fish, one red fish, one"
        tokens, passes = decode(session, client.tokenize(text), length=24)
        print(repr(client.detokenize(tokens)))
        print(f"{len(tokens)} tokens in {passes} passes")
