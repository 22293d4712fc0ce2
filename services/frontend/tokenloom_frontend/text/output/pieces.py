"""What each id adds to the output."""

import codecs
from collections.abc import Sequence

from tokenloom_frontend.text.tool_formats import TAGS
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer

# Special tokens are left out of the text, but parsers must see those that are tags. Each travels as
# a lone surrogate, which no decoded text can hold.
_STAND_INS = {tag: chr(0xD800 + index) for index, tag in enumerate(TAGS)}
_WITHOUT_STAND_INS = dict.fromkeys(map(ord, _STAND_INS.values()))


class OutputPieces:
    def __init__(self, tokenizer: Tokenizer) -> None:
        special_ids = tokenizer.spellings.ids
        self.visible = list(tokenizer.pieces)
        for token_id in special_ids.values():
            self.visible[token_id] = b""
        self._markers = {tag: char for tag, char in _STAND_INS.items() if tag in special_ids}
        self.stand_ins = {special_ids[tag]: char for tag, char in self._markers.items()}

    def marker(self, tag: str) -> str:
        """The text in which a tag reaches the parsers."""
        return self._markers.get(tag, tag)

    def clean(self, text: str) -> str:
        return text.translate(_WITHOUT_STAND_INS) if self.stand_ins and not text.isascii() else text


def decode(pieces: Sequence[bytes], ids: Sequence[int]) -> str:
    count = len(pieces)
    return codecs.decode(b"".join([pieces[i] for i in ids if 0 <= i < count]), "utf-8", "replace")
