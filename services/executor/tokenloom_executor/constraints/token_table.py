"""The frontend's tokens, as llguidance and as bitmasks need them."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from tokenloom_common import executor_pb2
from tokenloom_common.grammars import SPECIAL_MARK, refusal

# Bit id % 32 of word id // 32 stands for an id.
Mask = npt.NDArray[np.int32]


class TokenTable:
    def __init__(self, hello: executor_pb2.Hello) -> None:
        if not 0 < hello.token_count == len(hello.token_pieces):
            raise refusal("the frontend sent no table of token pieces")
        self.count = hello.token_count
        self.pieces = list(hello.token_pieces)
        for token_id in hello.special_token_ids:
            self.pieces[token_id] = SPECIAL_MARK + self.pieces[token_id]
        self.everything = self.mask_of(token_id for token_id, piece in enumerate(self.pieces) if piece)

    def mask_of(self, ids: Iterable[int]) -> Mask:
        bits = np.zeros(-(-self.count // 32) * 32, bool)
        bits[[token_id for token_id in ids if token_id < self.count]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)
