"""How much of a sequence's cached pages it can start from."""

from collections.abc import Iterable, Sequence

from tokenloom_executor.cache.specs import AttentionSpec, WindowSpec


def usable_prefix(
    specs: Sequence[AttentionSpec], found: Iterable[list[int | None]], null_block: int
) -> tuple[list[list[int]], int]:
    """Takes each page's cached blocks, by group. A prefix is usable if its next token has all it attends to.

    Returns the blocks of the longest such prefix, and how many pages lead up to the last block found.
    """
    pages, usable, common = [], 0, 0
    # By spec: the page after the last one that is missing.
    gaps: dict[AttentionSpec, int] = {}
    for end, blocks in enumerate(found, 1):
        if blocks.count(None) < len(blocks):
            common = end
        if None in blocks:
            gaps |= {specs[group]: end for group, block in enumerate(blocks) if block is None}
            if not all(isinstance(spec, WindowSpec) for spec in gaps):
                break
        pages.append([null_block if block is None else block for block in blocks])
        if not gaps or all(gap <= spec.first_page(end) for spec, gap in gaps.items()):
            usable = end
    return pages[:usable], common
