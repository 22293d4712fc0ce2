"""Log-probabilities in OpenAI's two shapes. Each token's become JSON at once, at a fifth of the memory."""

import codecs
from collections.abc import Iterable, Sequence

import orjson

from tokenloom.v1.inference_pb2 import TokenLogprob
from tokenloom_common.failures import bad_field
from tokenloom_frontend.openai.bodies import Json

# In one whole answer, alternatives included.
MAX_LOGPROBS = 1 << 20
# JSON has no infinity. This is OpenAI's stand-in.
_LOWEST = -9999.0


def check_logprob_count(count: int) -> None:
    if count > MAX_LOGPROBS:
        raise bad_field("logprobs", f"made {count} entries for one answer, and the limit is {MAX_LOGPROBS}")


def chat_logprobs(entries: Iterable[TokenLogprob]) -> list[orjson.Fragment]:
    return [
        fragment(_described(entry) | {"top_logprobs": [_described(other) for other in entry.top]})
        for entry in entries
    ]


class CompletionLogprobs:
    """One choice's, in the columns of /v1/completions. It follows the offset from one delta to the next."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def columns(self, entries: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self.offset)
            self.offset += len(self._decode(entry.piece))
        return {
            "tokens": [_token(entry.piece) for entry in entries],
            "token_logprobs": [max(entry.logprob, _LOWEST) for entry in entries],
            "top_logprobs": [fragment(_alternatives(entry)) for entry in entries],
            "text_offset": offsets,
        }


def fragment(value: object, option: int | None = None) -> orjson.Fragment:
    # orjson's own buffer is never less than a kilobyte, so this keeps a copy.
    return orjson.Fragment(bytes(memoryview(orjson.dumps(value, option=option))))


def _described(entry: TokenLogprob) -> Json:
    piece = entry.piece
    return {"token": _token(piece), "logprob": max(entry.logprob, _LOWEST), "bytes": list(piece)}


def _alternatives(entry: TokenLogprob) -> dict[str, float]:
    """The token itself is always among them. Of two ids with one spelling, the better stands."""
    found: dict[str, float] = {}
    for other in (*entry.top, entry):
        found.setdefault(_token(other.piece), max(other.logprob, _LOWEST))
    return found


def _token(piece: bytes) -> str:
    """Part of a character is spelled as OpenAI spells it, so that two such tokens stay apart."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
