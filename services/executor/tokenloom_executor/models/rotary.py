"""Rotary position encoding, and the ways of stretching it over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_executor.checkpoints.config import Config

_TABLE_CHUNK = 4096


@dataclass(frozen=True)
class Rotary:
    # Radians a position, for each pair of a head's elements.
    frequencies: tuple[float, ...]
    # Multiplies the cosines and sines.
    gain: float

    def table(self, positions: int) -> Tensor:
        """As `Kernels.rotate_and_store` takes it. The angles are float64, to stay exact at late positions."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float64)
        table = torch.empty(positions, 2 * len(frequencies))
        for chunk in torch.split(torch.arange(positions), _TABLE_CHUNK):
            angles = chunk[:, None] * frequencies
            table[chunk] = (torch.cat([angles.cos(), angles.sin()], 1) * self.gain).float()
        return table


def rope_settings(config: Config) -> Config:
    """One section, whether they were saved as `rope_scaling` and top-level keys or as `rope_parameters`."""
    section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    length = config.integer("max_position_embeddings", least=2)
    # Model cards say to add `rope_scaling`, also to a config that keeps its base in `rope_parameters`.
    outer = {**config.values, **config.section("rope_parameters").values}
    section = section.with_defaults(
        rope_type=section.values.get("type"),
        rope_theta=outer.get("rope_theta"),
        partial_rotary_factor=outer.get("partial_rotary_factor"),
        max_position_embeddings=length,
        original_max_position_embeddings=length,
    )
    if config.has(key := "original_max_position_embeddings"):
        return section.with_values(**{key: config.values[key]})
    return section


def stretched_length(rope: Config) -> int:
    """People turn YaRN on by adding it to a config, and leave max_position_embeddings as it was."""
    own = rope.integer("max_position_embeddings")
    if rope.values["rope_type"] != "yarn":
        return own
    return max(own, round(min(_trained_length(rope) * _stretch(rope), 2**24)))


def read_rotary(rope: Config, head_size: int, context_length: int) -> Rotary:
    # The margin keeps a share that was worked out from a width from rounding down.
    width = int(head_size * min(rope.number("partial_rotary_factor", 1), 2) + 1e-6)
    if width % 2 or not 0 < width <= head_size:
        raise rope.error(
            "partial_rotary_factor", f"leaves {width} of a head's {head_size} elements to pair up"
        )
    if (theta := rope.number("rope_theta", 10_000)) <= 1:
        raise rope.error("rope_theta", f"must be above 1, not {theta}")
    # In Python, since torch's powers differ in the last bit from one vector unit to another.
    frequencies = torch.tensor([theta ** -(n / width) for n in range(0, width, 2)], dtype=torch.float64)
    if rope.has("frequency_divisors"):
        # How GGUF stores Llama 3's scaling.
        frequencies /= _per_pair(rope, "frequency_divisors", frequencies)
    scale = _SCALINGS[rope.choice("rope_type", _SCALINGS, "default")]
    frequencies, gain = scale(rope, frequencies, context_length)
    return Rotary(tuple(frequencies.tolist()), gain)


def _per_pair(rope: Config, key: str, frequencies: Tensor) -> Tensor:
    return torch.tensor(rope.numbers(key, len(frequencies)), dtype=torch.float64)


def _trained_length(rope: Config) -> int:
    return rope.integer("original_max_position_embeddings", least=2)


def _stretch(rope: Config) -> float:
    return rope.number("factor", rope.integer("max_position_embeddings") / _trained_length(rope))


def _llama3(rope: Config, frequencies: Tensor, _: int) -> tuple[Tensor, float]:
    """Slows the pairs that turned only a few times in the trained context, and leaves the fast ones."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * _trained_length(rope) / math.tau
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(frequencies / rope.number("factor"), frequencies, kept), 1.0


def _yarn(rope: Config, frequencies: Tensor, _: int) -> tuple[Tensor, float]:
    """The same idea with a ramp over the pairs' indices, and sharper attention."""
    factor, pairs = _stretch(rope), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(_trained_length(rope) / (times * math.tau), rope.number("rope_theta", 10_000))

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs, dtype=torch.float64) - first) / (last - first or 0.001)).clamp(0, 1)
    gain = sharpening(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        gain = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    return torch.lerp(frequencies, frequencies / factor, slowed), rope.number("attention_factor", gain)


def _longrope(rope: Config, frequencies: Tensor, context_length: int) -> tuple[Tensor, float]:
    """Chooses by the served context, not by each sequence's length, so that a cached key never goes stale."""
    rope.refuse("long_mscale", "short_mscale")
    trained = _trained_length(rope)
    divisors = _per_pair(rope, "long_factor" if context_length > trained else "short_factor", frequencies)
    gain = math.sqrt(1 + math.log(max(_stretch(rope), 1), trained))
    return frequencies / divisors, rope.number("attention_factor", gain)


_SCALINGS: dict[str, Callable[[Config, Tensor, int], tuple[Tensor, float]]] = {
    "default": lambda rope, frequencies, _: (frequencies, 1.0),
    "linear": lambda rope, frequencies, _: (frequencies / rope.number("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
