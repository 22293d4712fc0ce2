"""The start-up check of the operations that only encoders and vision towers use."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from .comparison import Comparison
from .interface import Heads


def check_bidirectional(check: Comparison, heads: Heads, lengths: Sequence[int] = (3, 140, 1, 20)) -> None:
    ours, theirs, rows = check.kernels, check.reference, sum(lengths) + 2
    starts = torch.tensor([*accumulate([0, *lengths, 0])], dtype=torch.int32, device=ours.device)
    qkv = check.random(rows, heads.columns + 8)[:, 8:]
    for window, part in ((None, None), (20, range(rows // 2, rows))):
        shape = replace(heads, window=window)
        expected = theirs.attend_both_ways(qkv.float(), starts, shape, part)
        check.expect("attend_both_ways", ours.attend_both_ways(qkv, starts, shape, part), expected)
    backwards = torch.arange(rows, dtype=torch.int32, device=ours.device).flip(0)
    for positions, pairs in ((None, heads.size // 2), (backwards, heads.size // 4)):
        angles, expected = check.random(rows, pairs, dtype=torch.float32), qkv.to(torch.float32, copy=True)
        rotary = torch.cat([angles.cos(), angles.sin()], 1)
        ours.rotate(qkv[:, : heads.query_columns], heads.size, rotary, positions)
        theirs.rotate(expected[:, : heads.query_columns], heads.size, rotary, positions)
        check.expect("rotate", qkv, expected)
