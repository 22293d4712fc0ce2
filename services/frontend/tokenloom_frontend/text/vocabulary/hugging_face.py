"""The back end for tokenizer.json."""

import os
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence

import tokenizers
from tokenizers import AddedToken

from tokenloom_frontend.text.vocabulary.spellings import Part
from tokenloom_frontend.text.vocabulary.tokenizer import PairTemplate, Tokenizer, UnencodableError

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
            self.pair_template = _pair_template(inner.encode("a", "a"))

        self._aliases: dict[int, str] = {}
        self._real_ids: dict[int, list[int]] = {}
        inner.add_special_tokens([token for token in rowless.values() if not token.special])
        self._hide(special, pieces)
        others = {token.content: i for i, token in added.items() if i not in special}
        super().__init__(pieces, {token.content: token_id for token_id, token in special.items()}, others)

    def _stop_finding(self, added_ids: Mapping[str, int]) -> None:
        added = self._inner.get_added_tokens_decoder()
        self._hide({token_id: added[token_id] for token_id in added_ids.values()}, self.pieces)

    def _hide(self, tokens: dict[int, AddedToken], pieces: list[bytes]) -> None:
        """The library finds either all special tokens or none.

        So it is told to find none, and each gets a secret alias that it does find, with the same effect on
        the text around it.
        """
        inner, secret = self._inner, secrets.token_hex(12)
        aliases = {
            i: AddedToken(f"<{secret}{i}>", lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for i, token in tokens.items()
        }
        inner.add_special_tokens([token for token in tokens.values() if not token.special])
        inner.add_tokens(list(aliases.values()))
        inner.encode_special_tokens = True
        self._aliases |= {token_id: alias.content for token_id, alias in aliases.items()}
        real_ids = {inner.token_to_id(alias.content) or 0: [i] for i, alias in aliases.items()}
        if any(alias < len(pieces) and pieces[alias] for alias in real_ids):
            raise ValueError("its ids have gaps that added tokens would fall into")
        self._real_ids |= real_ids
        # A token that is in the model's own vocabulary too can come out of ordinary merges.
        byte_ids = {
            piece[0]: i for i, piece in enumerate(pieces) if len(piece) == 1 and i not in self._aliases
        }
        unknown = getattr(inner.model, "unk_token", None) or "<unk>"
        for token_id, token in tokens.items():
            if token.content != unknown or len(byte_ids) == 256:
                self._real_ids[token_id] = [byte_ids[byte] for byte in pieces[token_id] if byte in byte_ids]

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


def _pair_template(probe: tokenizers.Encoding) -> PairTemplate:
    first, second = ([at for at, text in enumerate(probe.sequence_ids) if text == n] for n in (0, 1))
    if not (first and second):
        return PairTemplate()
    ids, types = probe.ids, probe.type_ids
    early = second[0] - types.index(1) if 1 in types else None
    return PairTemplate(ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :], early)


def _piece_reader(inner: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    description = repr(inner.decoder or inner.pre_tokenizer)
    if "ByteLevel" in description:
        return byte_level_piece
    if "▁" in description or "ByteFallback" in description:
        return sentencepiece_piece
    if isinstance(inner.model, tokenizers.models.WordPiece):
        decoder = inner.decoder or tokenizers.decoders.WordPiece(inner.model.continuing_subword_prefix)
        # The decoder treats a text's first token apart, so another goes before it.
        return lambda token: str(decoder.decode(["a", token]))[1:].encode()
    raise ValueError("only byte-level, SentencePiece-style and WordPiece tokenizers are supported")
