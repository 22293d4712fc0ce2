"""Sets of characters, as sorted inclusive ranges of code points."""

import sys
from collections.abc import Iterable

CharSet = tuple[tuple[int, int], ...]
# No UTF-8 text holds a surrogate.
EVERY_CHAR: CharSet = ((0, 0xD7FF), (0xE000, sys.maxunicode))


def char_set(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    clipped = ((max(low, start), min(high, end)) for low, high in ranges for start, end in EVERY_CHAR)
    for low, high in sorted(each for each in clipped if each[0] <= each[1]):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(chars: CharSet) -> CharSet:
    starts, ends = [0, *(high + 1 for _, high in chars)], [*(low - 1 for low, _ in chars), sys.maxunicode]
    return char_set(zip(starts, ends, strict=True))


def overlap(first: CharSet, second: CharSet) -> bool:
    return any(low <= end and start <= high for low, high in first for start, end in second)


def as_regex(chars: CharSet) -> str:
    """In syntax that Rust and Python share."""
    if not chars:
        return r"[^\s\S]"
    if len(chars) == 1 and chars[0][0] == chars[0][1]:
        return _escaped(chars[0][0])
    return f"[{''.join(_escaped(low) + f'-{_escaped(high)}' * (high > low) for low, high in chars)}]"


def _escaped(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
