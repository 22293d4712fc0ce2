"""The tiktoken back end: named encodings, described rank files, and Llama 3's tokenizer.model."""

import base64
import json
import re
from collections.abc import Sequence
from pathlib import Path

import tiktoken

from tokenloom_frontend.text.vocabulary.patterns import NAMED_PATTERNS
from tokenloom_frontend.text.vocabulary.spellings import Part
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer, UnencodableError, Vocabulary

# On a longer word, tiktoken's regex runs out of stack, and older versions merge in quadratic time.
MAX_RUN_CHARS = 100_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN_CHARS + 1}}}|(?<!\s)\s{{{MAX_RUN_CHARS + 1}}}")
_MAX_ID = 2**24
_EOS_SPELLINGS = ("<|eot_id|>", "<|im_end|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>")
# Llama 3 has 256 special tokens after its ranks. Those not listed here are reserved.
_LLAMA3_SPECIALS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}
_LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
    "{{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


class TiktokenTokenizer(Tokenizer):
    def __init__(self, ranks: dict[bytes, int], pattern: str, special_ids: dict[str, int]) -> None:
        # tiktoken panics on each of these, some only when a request comes to need the token.
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise ValueError(f"the ranks have no token for the byte {missing[0]:#04x}")
        ids = [*ranks.values(), *set(special_ids.values())]
        if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < _MAX_ID:
            raise ValueError(f"each token needs an id of its own, from 0 to {_MAX_ID - 1}")
        self._encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        pieces = [b""] * (max(ids) + 1)
        for piece, token_id in ranks.items():
            pieces[token_id] = piece
        for spelling, token_id in special_ids.items():
            pieces[token_id] = spelling.encode()
        super().__init__(pieces, special_ids)
        if self._spell(sample := "Ab 12,\té_ 中文 😀  \r\n") != sample.encode():
            raise ValueError("the pattern is neither an encoding's name nor a regex that covers all text")

    def _encode(self, parts: Sequence[Part]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
                continue
            if len(part) > MAX_RUN_CHARS and _LONG_RUN.search(part):
                raise UnencodableError(f"has a word or a run of spaces over {MAX_RUN_CHARS} characters long")
            try:
                ids += self._encoding.encode_ordinary(part)
            except BaseException as error:  # a Rust panic isn't an Exception
                raise UnencodableError(f"can't be tokenized with tiktoken's pattern: {error}") from error
        return ids


def named_encoding(name: str) -> Vocabulary:
    if name not in (names := tiktoken.list_encoding_names()):
        raise ValueError(f"it is neither a .json file nor one of {', '.join(names)}")
    encoding = tiktoken.get_encoding(name)
    return _vocabulary(encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens)


def described_encoding(path: Path) -> Vocabulary:
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it isn't valid JSON: {error}") from None
    match description:
        case {"ranks": str(ranks), "pattern": str(pattern), **rest} if rest.keys() <= {"special_tokens"}:
            special_ids = rest.get("special_tokens", {})
        case _:
            raise ValueError('it must be an object of "ranks", "pattern" and perhaps "special_tokens"')
    if not isinstance(special_ids, dict) or any(type(value) is not int for value in special_ids.values()):
        raise ValueError('"special_tokens" must map each spelling to an id')
    return _vocabulary(_read_ranks(path.parent / ranks), NAMED_PATTERNS.get(pattern, pattern), special_ids)


def is_rank_file(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\s", file.read(256)) is not None


def llama3_encoding(path: Path) -> Vocabulary:
    ranks = _read_ranks(path)
    reserved = (f"<|reserved_special_token_{number}|>" for number in range(256))
    special_ids = {_LLAMA3_SPECIALS.get(at) or next(reserved): len(ranks) + at for at in range(256)}
    vocabulary = _vocabulary(ranks, NAMED_PATTERNS["llama3"], special_ids)
    vocabulary.templates["default"] = _LLAMA3_TEMPLATE
    return vocabulary


def _vocabulary(ranks: dict[bytes, int], pattern: str, special_ids: dict[str, int]) -> Vocabulary:
    tokenizer = TiktokenTokenizer(ranks, pattern, special_ids)
    endings = [spelling for spelling in _EOS_SPELLINGS if spelling in special_ids]
    named = {"eos_token": endings[0]} if endings else {}
    if (bos := _LLAMA3_SPECIALS[0]) in special_ids:
        named["bos_token"] = bos
        tokenizer.leading_ids = [special_ids[bos]]
    return Vocabulary(tokenizer, [special_ids[spelling] for spelling in endings], named)


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise ValueError(f"line {number} of {path} isn't a base64 token and its rank") from None
    return ranks
