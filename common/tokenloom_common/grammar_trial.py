"""The program that tries grammars out. grammars.py runs it by its path, to load only llguidance.

It reads a table of pieces, then one grammar after another, and answers each that it survives with a byte.
"""

import marshal
import os
import random
import resource
import signal
import sys
import threading

import llguidance

# Both in CPU time, so that a busy machine refuses nothing.
COMPILE_SECONDS = 2.0
WALK_SECONDS = 0.5
_WALK_TOKENS = 16
# Less than any thread of a service has.
_STACK_BYTES = 2 << 20
# Errors go to callers and to logs, and the verbose ones quote the output.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class _Source:
    """What TokenizerWrapper reads."""

    # Each request has its own ending ids, so llguidance gets none, and makes up one more id as its own.
    eos_token_id = bos_token_id = None

    def __init__(self, pieces: list[bytes]) -> None:
        self.tokens = pieces

    def __call__(self, text: bytes) -> list[int]:
        """Asked which tokens to force for a grammar's fixed text. With none, the model chooses."""
        return []


def new_tokenizer(pieces: list[bytes]) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Source(pieces)))


def start_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    return matcher


def _walk(matcher: llguidance.LLMatcher) -> None:
    """Masks are computed on the step loop, so what they cost counts too."""
    chance = random.Random(0)
    for _ in range(_WALK_TOKENS):
        bias = matcher.compute_logit_bias()
        if matcher.is_stopped():
            return
        token = bias.find(200, chance.randrange(len(bias)), -1)
        matcher.consume_token(token if token >= 0 else max(bias.find(200), 0))


def _serve() -> None:
    tokenizer = new_tokenizer(marshal.load(sys.stdin.buffer))
    while True:
        try:
            grammar = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        # Nothing handles the timer's signal, so it ends the process.
        signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
        matcher = start_matcher(tokenizer, grammar)
        signal.setitimer(signal.ITIMER_PROF, WALK_SECONDS)
        _walk(matcher)
        signal.setitimer(signal.ITIMER_PROF, 0)
        del matcher
        sys.stdout.buffer.write(b"+")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
