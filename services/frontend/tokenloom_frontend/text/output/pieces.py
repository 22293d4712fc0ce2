"""What each id adds to the output."""

import codecs
from collections.abc import Sequence

from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer


def visible_pieces(tokenizer: Tokenizer) -> list[bytes]:
    """Special tokens are left out of the text."""
    visible = list(tokenizer.pieces)
    for token_id in tokenizer.spellings.ids.values():
        visible[token_id] = b""
    return visible


def decode(pieces: Sequence[bytes], ids: Sequence[int]) -> str:
    return codecs.decode(_join(pieces, ids), "utf-8", "replace")


def unfinished_character(pieces: Sequence[bytes], ids: Sequence[int]) -> bytes:
    """The first bytes of the character in which the ids end, if they end inside one."""
    tail = _join(pieces, ids[-3:])
    return tail[codecs.utf_8_decode(tail, "replace", False)[1] :]


def _join(pieces: Sequence[bytes], ids: Sequence[int]) -> bytes:
    count = len(pieces)
    return b"".join([pieces[i] for i in ids if 0 <= i < count])
