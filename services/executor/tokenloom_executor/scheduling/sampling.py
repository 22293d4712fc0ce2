"""A request's Sampling, as the records that the samplers read."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenloom.v1 import common_pb2
from tokenloom_kernels.layout import SAMPLE_SETTINGS, split_mix

FIELD_OFFSETS = {name: place[1] for name, place in (SAMPLE_SETTINGS.fields or {}).items()}
# GPUs flush smaller floats to zero.
_SMALLEST = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class TokenRange:
    """The ids that a frontend's tokenizer has: those below `count`, except the `missing` ones."""

    count: int
    missing: Sequence[int] = ()


@dataclass(slots=True)
class DrawSpec:
    """How to draw a token."""

    record: bytes
    bias: bytes = b""
    penalized: bool = False
    # The 32-bit entries of a grammar's mask, or 0 without one.
    mask_size: int = 0
    has_lists: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_lists = bool(self.bias or self.penalized or self.mask_size)

    def list_size(self, history: int) -> int:
        return len(self.bias) // 4 + self.mask_size + self.penalized * history


def draw_record(sampling: common_pb2.Sampling, choice: int, token_count: int, logprobs: int | None) -> bytes:
    """All of a draw's settings but its position and its lists."""
    temperature = sampling.temperature if sampling.HasField("temperature") else 1.0
    repetition = sampling.repetition_penalty if sampling.HasField("repetition_penalty") else 1.0
    record = np.zeros(1, SAMPLE_SETTINGS)
    seed_key = split_mix(np.array([sampling.seed], np.uint64), record["key"])
    record["key"] = split_mix(seed_key, np.array([choice], np.uint64))
    record["temperature"] = temperature if temperature >= _SMALLEST else 0.0
    record["top_p"] = sampling.top_p if sampling.HasField("top_p") else 1.0
    record["min_p"] = sampling.min_p
    record["repetition_penalty"] = max(repetition, _SMALLEST)
    record["presence_penalty"] = sampling.presence_penalty
    record["frequency_penalty"] = sampling.frequency_penalty
    record["top_k"] = sampling.top_k if sampling.top_k < token_count else 0
    record["token_count"] = token_count
    record["logprob_count"] = 0 if logprobs is None else 1 + logprobs
    return record.tobytes()


def with_logprob(record: bytes) -> bytes:
    """The same draw, reporting its token's log-probability and no other."""
    changed = bytearray(record)
    struct.pack_into("i", changed, FIELD_OFFSETS["logprob_count"], 1)
    return bytes(changed)


def has_penalties(sampling: common_pb2.Sampling) -> bool:
    additive = sampling.presence_penalty or sampling.frequency_penalty
    return bool(additive) or sampling.repetition_penalty not in (0, 1)


def pack_bias(bias: Mapping[int, float], tokens: TokenRange, banned: Iterable[int] = ()) -> bytes:
    """Also bans the ids that the tokenizer lacks. Ids past its last are left out, and never drawn anyway."""
    merged = {**bias, **dict.fromkeys([*tokens.missing, *banned], -math.inf)}
    return b"".join(struct.pack("if", *pair) for pair in merged.items() if pair[0] < tokens.count)
