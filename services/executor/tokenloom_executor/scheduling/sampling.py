"""A request's Sampling, as the records that the samplers read."""

import math
import struct
from array import array
from collections.abc import Iterable, Mapping

import numpy as np

from tokenloom.v1 import common_pb2
from tokenloom_executor.scheduling.plan import Draws
from tokenloom_kernels.layout import SAMPLE_SETTINGS, split_mix

_OFFSETS = {name: field[1] for name, field in (SAMPLE_SETTINGS.fields or {}).items()}
# GPUs flush smaller floats to zero.
_SMALLEST = float(np.finfo(np.float32).tiny)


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
    struct.pack_into("i", changed, _OFFSETS["logprob_count"], 1)
    return bytes(changed)


def has_penalties(sampling: common_pb2.Sampling) -> bool:
    return sampling.repetition_penalty not in (0, 1) or bool(
        sampling.presence_penalty or sampling.frequency_penalty
    )


def bias_words(bias: Mapping[int, float], banned: Iterable[int], token_count: int) -> bytes:
    """Ids from `token_count` up are left out, since they are never drawn anyway."""
    merged = {**bias, **dict.fromkeys(banned, -math.inf)}
    return b"".join(struct.pack("if", token, value) for token, value in merged.items() if token < token_count)


def attach_bias(draws: Draws, index: int, words: bytes) -> None:
    _point(draws, index, "bias_start", len(draws.lists), len(words) // 8)
    draws.lists.frombytes(words)


def attach_history(draws: Draws, index: int, tokens: "array[int]", prompt_length: int) -> None:
    _point(draws, index, "history_start", len(draws.lists), len(tokens), prompt_length)
    draws.lists += tokens


def attach_allowed(draws: Draws, index: int, words: bytes) -> None:
    _point(draws, index, "allowed_start", len(draws.lists), len(words) // 4)
    draws.lists.frombytes(words)


def _point(draws: Draws, index: int, field: str, *values: int) -> None:
    """Sets `field` and those after it."""
    offset = index * SAMPLE_SETTINGS.itemsize + _OFFSETS[field]
    struct.pack_into(f"{len(values)}i", draws.settings, offset, *values)
