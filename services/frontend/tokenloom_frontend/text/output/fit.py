"""Tells whether an answer's text so far satisfies its constraint, which is where a stop string may cut it."""

from concurrent.futures import Future
from functools import cached_property

from tokenloom_common.grammar_matcher import CompiledGrammar, Matcher
from tokenloom_common.grammars import SPECIAL_MARK, GrammarCompiler
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer


class Fit:
    """One choice's text, matched byte by byte, since a stop string can start inside a token."""

    def __init__(self, compiled: Future[CompiledGrammar], first_byte_id: int) -> None:
        self.compiled, self._first_byte_id = compiled, first_byte_id
        # The text can leave the grammar: it lacks any special token or tool call that the grammar has.
        self._astray = False

    def for_another_choice(self) -> "Fit":
        return Fit(self.compiled, self._first_byte_id)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.compiled.result())

    def advance(self, text: str) -> None:
        ids = [self._first_byte_id + byte for byte in text.encode()]
        if ids and not self._astray:
            self._astray = not self._matcher.takes(ids)
            self._matcher.consume([] if self._astray else ids)

    @property
    def satisfied(self) -> bool:
        return not self._astray and self._matcher.is_accepting()


class FitCompiler:
    """Thread-safe. Costs nothing until a request has both a constraint and a stop string."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._count = count = len(tokenizer.pieces)
        # A grammar may name special tokens, so they keep their ids. Ids for the 256 bytes follow the rest.
        special = {i: SPECIAL_MARK + name.encode() for name, i in tokenizer.spellings.ids.items()}
        self._compiler = GrammarCompiler(
            lambda: [special.get(i, b"") for i in range(count)] + [bytes([byte]) for byte in range(256)]
        )

    def at_start(self, grammar: str, tenant: str) -> Fit:
        """Returns at once. The Fit blocks if it is used before it is `compiled`."""
        return Fit(self._compiler.submit(grammar, tenant), self._count)
