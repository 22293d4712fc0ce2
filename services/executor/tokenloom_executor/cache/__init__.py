"""The one owner of the KV cache's blocks and of the prefix index. It imports no torch.

A *page* is 16 tokens of one sequence. Layers with the same spec form *groups* of one size, and a *block*
holds one page for one group. Most models have a single group, and then a block is a page.
"""
