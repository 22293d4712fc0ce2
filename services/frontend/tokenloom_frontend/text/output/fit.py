"""Tells whether an answer's text so far satisfies its constraint, which is where a stop string may cut it."""

import functools
import threading

import llguidance

from tokenloom.internal.failures import RequestError
from tokenloom.internal.grammar_trial import Trials
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer

_BYTES = [bytes([byte]) for byte in range(256)]
_CACHED_GRAMMARS = 16


class Fit:
    """One choice's text, matched byte by byte, since a stop string can start inside a token."""

    def __init__(self, matcher: llguidance.LLMatcher, first_byte_id: int) -> None:
        self._matcher, self._first_byte_id = matcher, first_byte_id
        # The text can leave the grammar: it lacks any special token or tool call that the grammar has.
        self._astray = False

    def fork(self) -> "Fit":
        return Fit(self._matcher.deep_copy(), self._first_byte_id)

    def advance(self, text: str) -> None:
        ids = [self._first_byte_id + byte for byte in text.encode()]
        self._astray = self._astray or self._matcher.try_consume_tokens(ids) < len(ids)

    @property
    def satisfied(self) -> bool:
        return not self._astray and self._matcher.is_accepting()


class Fits:
    """Thread-safe. Costs nothing until a request has both a constraint and a stop string."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._trials: Trials | None = None
        self._cached = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def at_start(self, grammar: str) -> Fit:
        """To be forked, not advanced. Blocks while the grammar compiles, and raises BAD_CONSTRAINT."""
        compiled = self._cached(grammar)
        if isinstance(compiled, RequestError):
            raise RequestError.from_failure(compiled.to_failure())
        return compiled

    def _compile(self, grammar: str) -> Fit | RequestError:
        count = len(self._tokenizer.pieces)
        with self._lock:
            if self._trials is None:
                # A grammar may name special tokens, so they keep their ids, with the mark of llguidance.
                marked = {i: b"\xff" + name.encode() for name, i in self._tokenizer.spellings.ids.items()}
                self._trials = Trials([marked.get(token_id, b"") for token_id in range(count)] + _BYTES)
        try:
            return Fit(self._trials.compile(grammar), count)
        except RequestError as error:
            return error.with_traceback(None)
        except OSError as error:  # no fault of the grammar's, so it isn't cached
            raise RequestError("OVERLOADED", f"constraint wasn't compiled: {error}") from error
