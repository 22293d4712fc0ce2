"""What a tier counts. The link's TierStats has the same fields."""

from dataclasses import dataclass


@dataclass
class TierCounts:
    name: str
    hits: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    errors: int = 0
    dropped_writes: int = 0
