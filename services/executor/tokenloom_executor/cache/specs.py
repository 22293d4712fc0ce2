"""What each layer needs the cache to keep, and how layers are grouped to share one pool of blocks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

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

    @property
    def width(self) -> int:
        """The elements that one token takes."""
        return 2 * self.kv_heads * self.head_size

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
class LatentSpec(AttentionSpec):
    """The layer keeps one compressed vector for each token, which is both its key and its value."""

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size


@dataclass(frozen=True)
class CacheLayout:
    """A block is a stack of slices. A slice holds a page of the widest layer, or of several narrower ones."""

    # For each group: its spec, and the numbers of its attention layers. Groups with no window come first.
    specs: tuple[AttentionSpec, ...]
    layers: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, layer_specs: Sequence[AttentionSpec]) -> "CacheLayout":
        if not layer_specs:
            # An encoder's. Its one group holds nothing, and its pool has no pages.
            return cls((AttentionSpec(0, 0),), ((),))
        by_spec = defaultdict(list)
        for layer, spec in enumerate(layer_specs):
            by_spec[spec].append(layer)
        widest = max(spec.width for spec in by_spec)
        abreast = {spec: widest // spec.width for spec in by_spec}
        counts = [-(-len(layers) // abreast[spec]) for spec, layers in by_spec.items()]
        allowed = _MOST_WASTE * sum(counts)
        slices = max(n for n in range(1, min(counts) + 1) if sum(-count % n for count in counts) <= allowed)
        groups = [
            (spec, tuple(by_spec[spec][start : start + slices * abreast[spec]]))
            for spec in sorted(by_spec, key=lambda spec: isinstance(spec, WindowSpec))
            for start in range(0, len(by_spec[spec]), slices * abreast[spec])
        ]
        return cls(*zip(*groups, strict=True))

    @property
    def groups(self) -> int:
        return len(self.specs)

    @property
    def slice_width(self) -> int:
        return max(spec.width for spec in self.specs)

    @property
    def slices(self) -> int:
        return 1 + max(self.place(group, len(layers) - 1)[0] for group, layers in enumerate(self.layers))

    @property
    def block_elements(self) -> int:
        return self.slices * self.slice_width * PAGE_SIZE

    def place(self, group: int, index: int) -> tuple[int, int]:
        """Where a group's nth layer has its page: the slice, and the elements before it there."""
        width = self.specs[group].width
        number, before = divmod(index, self.slice_width // width)
        return number, before * width * PAGE_SIZE

    def blocks_needed(self, tokens: int) -> int:
        return sum(spec.most_pages(pages_for(tokens)) for spec in self.specs)

    def shared_blocks(self, prompt_length: int) -> int:
        """How many all sequences with one prompt have in common to their end. Their windows part."""
        return (prompt_length - 1) // PAGE_SIZE * sum(not isinstance(spec, WindowSpec) for spec in self.specs)

    def longest_sequence(self, pages: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can reach in a pool of `pages`."""
        return bisect_right(range(1, limit + 1), pages * self.groups, key=self.blocks_needed)
