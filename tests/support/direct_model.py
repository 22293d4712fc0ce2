"""Runs a loaded model on a kernel set, with no scheduler or processes."""

from dataclasses import replace

import torch

from tests.support.tiny_models import VOCAB_SIZE
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.models.loading import load_model
from tokenloom_executor.running.kv_cache import KvCache
from tokenloom_executor.running.recurrent_states import RecurrentStates
from tokenloom_kernels.interface import Adapters, Batch
from tokenloom_kernels.layout import PAGE_SIZE
from tokenloom_kernels.reference import ReferenceKernels

# Longer than any window, and than any unscaled context, that the tests set.
PROMPT = torch.randint(3, VOCAB_SIZE, (90,), generator=torch.Generator().manual_seed(0)).tolist()
TOLERANCE = 0.03


class DirectModel:
    def __init__(self, path, kernels=None, context_limit=None, shard=None, **settings):
        self.kernels = kernels or ReferenceKernels()
        settings = ExecutorSettings(model=str(path), context_length=context_limit, **settings)
        self.model = load_model(settings, self.kernels, shard)

    def logprobs(self, tokens=PROMPT, store=None, slot=0):
        """[len(tokens), vocabulary], from one pass on the first pages."""
        rows, pages = len(tokens), -(-len(tokens) // PAGE_SIZE)

        def ints(values):
            return torch.tensor(list(values), dtype=torch.int32, device=self.kernels.device)

        order, zeros = ints(range(rows)), ints([0] * rows)
        batch = Batch(
            tokens=ints(tokens),
            positions=order,
            slots=order,
            cache_slots=order,
            page_starts=zeros,
            mask_starts=zeros,
            mask_counts=zeros,
            pass_starts=ints([0] + [rows] * rows),
            lists=ints(range(pages)),
            adapters=store and Adapters(zeros + slot, store.table, store.memory),
        )
        hidden = self.model.forward(self.model.embedding(batch.tokens), context_for(self.model, batch, pages))
        return self.model.embedding.logits(hidden).log_softmax(-1).cpu()

    def key_frequencies(self):
        """Those of each layer."""
        return [layer.rotary.frequencies for layer in self.model.attention_layers]


def context_for(model, batch, pages):
    """A new cache, in which each group of layers has the batch's `pages` pages to itself."""
    groups, last = range(model.cache_layout.groups), int(batch.positions.max())
    cache = KvCache(model, len(groups) * pages, last + 1)
    cache.reach(last)
    moved = [(batch.lists + n * pages, batch.cache_slots + n * pages * PAGE_SIZE) for n in groups]
    context = cache.context([replace(batch, lists=lists, cache_slots=slots) for lists, slots in moved])
    if not model.recurrent_layers:
        return context
    # Each pass starts from the empty state, and has one of its own.
    rows, passes = len(batch.tokens), batch.page_starts.unique(return_inverse=True)[1].tolist()
    states = RecurrentStates(model, max(passes) + 1, rows)
    states.stage([max(passes) + 1] * rows, passes, rows)
    return states.added_to(context)


@torch.no_grad()
def expected_logprobs(reference, tokens=PROMPT):
    return reference(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def gap(first, second):
    return float((first - second).abs().max())
