"""What a processor's vector unit offers, and the register tiles that fit it."""

import platform
from dataclasses import dataclass

from numba import config
from numba.core.codegen import get_host_cpu_features

# Floats in a logical vector. The same on every unit, so that every unit sums in the same order.
LANES = 16


@dataclass(frozen=True)
class Tiling:
    """A tile keeps up to `sums` vectors of results in registers, for up to `rows` rows."""

    rows: int
    sums: int

    def width(self, rows: int) -> int:
        """How many vectors of each row a tile of this height holds. Every width divides the wider ones."""
        return next(width for width in (4, 2, 1) if rows * width <= self.sums)


@dataclass(frozen=True)
class Unit:
    """Features go by LLVM's names."""

    features: frozenset[str]

    @classmethod
    def parse(cls, features: str) -> "Unit":
        return cls(frozenset(name[1:] for name in features.split(",") if name.startswith("+")))

    def has(self, *any_of: str) -> bool:
        return not self.features.isdisjoint(any_of)

    @property
    def bits(self) -> int:
        return 512 if self.has("avx512bw") else 256 if self.has("avx2") else 128

    @property
    def float_tiling(self) -> Tiling:
        # AVX2's 16 registers and NEON's 32 both hold eight logical vectors.
        return Tiling(8, 24) if self.bits == 512 else Tiling(6, 6)

    @property
    def integer_tiling(self) -> Tiling:
        return Tiling(6, 12) if self.bits == 512 else Tiling(4, 4)


def _host() -> Unit:
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    # Every 64-bit ARM processor has NEON, and LLVM doesn't list it on every system.
    return Unit.parse(features + (",+neon" if platform.machine() in ("arm64", "aarch64") else ""))


HOST = _host()
