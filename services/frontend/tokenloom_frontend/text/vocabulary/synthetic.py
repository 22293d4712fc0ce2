"""A made-up vocabulary of any size, for models with random weights."""

import itertools
import string
from collections.abc import Iterator

from tokenloom_frontend.text.vocabulary.patterns import LLAMA3
from tokenloom_frontend.text.vocabulary.tiktoken_ranks import TiktokenTokenizer
from tokenloom_frontend.text.vocabulary.tokenizer import Vocabulary

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def synthetic_vocabulary(size: int, eos_ids: list[int]) -> Vocabulary:
    """Every id has bytes, and some are parts of characters, so that detokenizing does its real work."""
    eos_ids = [token_id for token_id in eos_ids if token_id < size] or [size - 1]
    if size < 256 + len(eos_ids):
        raise ValueError(f"vocab_size {size} leaves no room for 256 bytes and the end tokens")
    special_ids = {f"<|end_{token_id}|>": token_id for token_id in eos_ids}
    ordinary_ids = (token_id for token_id in range(size) if token_id not in eos_ids)
    tokenizer = TiktokenTokenizer(dict(zip(_pieces(), ordinary_ids, strict=False)), LLAMA3, special_ids)
    return Vocabulary(tokenizer, eos_ids, {"eos_token": next(iter(special_ids))}, {"default": _TEMPLATE})


def _pieces() -> Iterator[bytes]:
    yield from (bytes([byte]) for byte in range(256))
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase.encode(), repeat=length):
            yield b" " + bytes(letters)
            if length > 1:
                yield bytes(letters)
