"""What each layer needs the cache to keep, and how layers are grouped to share one pool of blocks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom_common.failures import StartupError
from tokenloom_kernels.layout import PAGE_SIZE

# A windowed layer is sure of room for its window and a prefill chunk of up to this many tokens.
_CHUNK_TOKENS = 512
# A spec's last group may be part empty. Groups are as large as they can be within this share of waste.
_MOST_WASTE = 1 / 12


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class AttentionSpec:
    """The layer keeps keys and values: those of every earlier token, unless this is a WindowSpec."""

    kv_heads: int
    head_size: int

    def first_page(self, page: int) -> int:
        """The earliest page that the tokens of `page`, and all later ones, attend to."""
        return 0

    def most_pages(self, pages: int) -> int:
        """How many blocks are enough to run through this many pages."""
        return pages


@dataclass(frozen=True)
class WindowSpec(AttentionSpec):
    """The layer reads only those of the last `window` tokens."""

    window: int

    def first_page(self, page: int) -> int:
        return max(0, page * PAGE_SIZE + 1 - self.window) // PAGE_SIZE

    def most_pages(self, pages: int) -> int:
        return min(pages, pages_for(self.window + min(self.window, _CHUNK_TOKENS)) + 1)


@dataclass(frozen=True)
class CacheLayout:
    # For each group: its spec, and the numbers of its attention layers. Groups with no window come first.
    specs: tuple[AttentionSpec, ...]
    layers: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, layer_specs: Sequence[AttentionSpec]) -> "CacheLayout":
        by_spec = defaultdict(list)
        for layer, spec in enumerate(layer_specs):
            by_spec[spec].append(layer)
        if len({(spec.kv_heads, spec.head_size) for spec in by_spec}) > 1:
            raise StartupError("layers that differ in their KV heads or head size aren't supported")
        counts, allowed = list(map(len, by_spec.values())), _MOST_WASTE * len(layer_specs)
        size = max(n for n in range(1, min(counts) + 1) if sum(-count % n for count in counts) <= allowed)
        groups = [
            (spec, tuple(by_spec[spec][start : start + size]))
            for spec in sorted(by_spec, key=lambda spec: isinstance(spec, WindowSpec))
            for start in range(0, len(by_spec[spec]), size)
        ]
        return cls(*zip(*groups, strict=True))

    @property
    def groups(self) -> int:
        return len(self.specs)

    @property
    def group_size(self) -> int:
        return len(self.layers[0])

    def blocks_needed(self, tokens: int) -> int:
        return sum(spec.most_pages(pages_for(tokens)) for spec in self.specs)

    def longest_sequence(self, pages: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can reach in a pool of `pages`."""
        return bisect_right(range(1, limit + 1), pages * self.groups, key=self.blocks_needed)
