"""The back end for tokenizer.json."""

import os
import re
import secrets
from collections.abc import Callable, Collection, Sequence

import tokenizers
from tokenizers import AddedToken

from tokenloom_frontend.text.vocabulary.spellings import Part
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer, UnencodableError

# Requests already have threads of their own, and a pool would take cores from the executor.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# Byte-level vocabularies write a visible byte as itself, and the others as characters from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {0x100 + index: byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_piece(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF_CHAR).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def sentencepiece_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


class HuggingFaceTokenizer(Tokenizer):
    """Takes over `inner`. Added tokens in `also_special` count as special, as in transformers.

    Added tokens from `vocab_size` up have no row in the model, so what spells one is ordinary text.
    """

    def __init__(
        self, inner: tokenizers.Tokenizer, also_special: Collection[str] = (), vocab_size: int | None = None
    ) -> None:
        self._inner = inner
        inner.no_truncation()
        inner.no_padding()
        added = inner.get_added_tokens_decoder()
        rowless = {i: added.pop(i) for i in list(added) if vocab_size and i >= vocab_size}
        special = {i: token for i, token in added.items() if token.special or token.content in also_special}
        piece_of = _piece_reader(inner)
        ids = inner.get_vocab()
        for token in rowless.values():
            del ids[token.content]
        pieces = [b""] * (max(ids.values()) + 1)
        for spelling, token_id in ids.items():
            verbatim = token_id in special or (token_id in added and piece_of is byte_level_piece)
            pieces[token_id] = spelling.encode() if verbatim else piece_of(spelling)
        del ids

        probe = inner.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if own:
            self.leading_ids, self.trailing_ids = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

        # The library finds either all special tokens or none. So it is told to find none, and each
        # gets a secret alias that it does find, with the same effect on the text around it.
        secret = secrets.token_hex(12)
        self._aliases = {token_id: f"<{secret}{token_id}>" for token_id in special}
        inner.add_special_tokens([token for token in (special | rowless).values() if not token.special])
        aliases = [
            AddedToken(self._aliases[i], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for i, token in special.items()
        ]
        inner.add_tokens(aliases)
        inner.encode_special_tokens = True
        self._real_ids = {inner.token_to_id(alias) or 0: [i] for i, alias in self._aliases.items()}
        if any(alias < len(pieces) and pieces[alias] for alias in self._real_ids):
            raise ValueError("its ids have gaps that added tokens would fall into")
        # A special token that is in the model's own vocabulary too can come out of ordinary merges.
        byte_ids = {piece[0]: i for i, piece in enumerate(pieces) if len(piece) == 1 and i not in special}
        unknown = getattr(inner.model, "unk_token", None) or "<unk>"
        for token_id, token in special.items():
            if token.content != unknown or len(byte_ids) == 256:
                self._real_ids[token_id] = [byte_ids[byte] for byte in pieces[token_id] if byte in byte_ids]
        super().__init__(pieces, {token.content: token_id for token_id, token in special.items()})

    def _encode(self, parts: Sequence[Part]) -> list[int]:
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        try:
            # Only the batch calls release the GIL.
            ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except BaseException as error:  # a Rust panic isn't an Exception
            raise UnencodableError(f"can't be tokenized: {error}") from error
        if self._real_ids.keys().isdisjoint(ids):
            return ids
        return [real for token_id in ids for real in self._real_ids.get(token_id, (token_id,))]


def _piece_reader(inner: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    description = repr(inner.decoder or inner.pre_tokenizer)
    if "ByteLevel" in description:
        return byte_level_piece
    if "▁" in description or "ByteFallback" in description:
        return sentencepiece_piece
    raise ValueError("only byte-level and SentencePiece-style tokenizers are supported")
