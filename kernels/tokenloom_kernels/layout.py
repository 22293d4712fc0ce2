"""Sizes and records that the scheduler and every kernel set share. Imports no torch."""

import numpy as np
import numpy.typing as npt

PAGE_SIZE = 16
MAX_TOP_LOGPROBS = 64
# From this length on, a kernel set may hand a pass's attention to a library.
LONG_PASS_ROWS = 2048

# The cache slot of a row that only pads a batch. Kernels write nothing to the cache for it.
PADDING_SLOT = -1
# What the sampler draws when a logit is NaN or +inf, or when no token is allowed.
NO_TOKEN = -1

# How to draw one token. Each `*_start` is an offset into the step's `lists`.
SAMPLE_SETTINGS = np.dtype(
    [
        ("key", "u8"),  # SplitMix64 of the seed, the choice and the position
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),  # 1 keeps all
        ("min_p", "f4"),  # 0 keeps all
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("top_k", "i4"),  # 0 keeps all
        ("token_count", "i4"),  # ids from here up are never drawn or listed
        ("logprob_count", "i4"),  # 0: none; 1 + n: the drawn token's and the n best
        ("bias_start", "i4"),  # pairs of an id, none twice, and a float's bits; -inf bans the id
        ("bias_count", "i4"),
        ("history_start", "i4"),  # the prompt's ids, then the output's
        ("history_count", "i4"),  # 0: no penalties
        ("prompt_count", "i4"),
        ("allowed_start", "i4"),  # bit id % 32 of word id // 32 is set if the id may be drawn
        ("allowed_count", "i4"),  # in words, which cover token_count; 0 allows all
    ]
)

# Only the log-probabilities that logprob_count asks for are defined.
SAMPLE_RESULT = np.dtype(
    [
        ("token", "i4"),
        ("logprob", "f4"),
        ("top_ids", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)

Bits = npt.NDArray[np.uint64]

# SplitMix64's constants.
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
MIX_MULTIPLIERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))


def split_mix(state: Bits, counter: Bits) -> Bits:
    """Output number `counter` of the SplitMix64 generator that starts from `state`."""
    bits: Bits = state + (counter + np.uint64(1)) * GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * MIX_MULTIPLIERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * MIX_MULTIPLIERS[1]
    return bits ^ (bits >> np.uint64(31))
