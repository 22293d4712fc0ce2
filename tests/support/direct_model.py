"""Runs a loaded model on a kernel set, with no scheduler or processes."""

import torch

from tests.support.tiny_models import VOCAB_SIZE
from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom_executor.models import load_model
from tokenloom_kernels.interface import Adapters, Batch
from tokenloom_kernels.layout import PAGE_SIZE
from tokenloom_kernels.reference import ReferenceKernels

# Longer than any window, and than any unscaled context, that the tests set.
PROMPT = torch.randint(3, VOCAB_SIZE, (90,), generator=torch.Generator().manual_seed(0)).tolist()
TOLERANCE = 0.03


class DirectModel:
    def __init__(self, path, kernels=None, context_limit=None, **settings):
        self.kernels = kernels or ReferenceKernels()
        self.model = load_model(ExecutorSettings(model=str(path), **settings), self.kernels, context_limit)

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
        cache = self.kernels.new_cache(self.model.shape.layers, pages, self.model.shape.heads)
        hidden = self.model.forward(self.model.embed(batch.tokens), batch, cache)
        return self.model.logits(hidden).log_softmax(-1).cpu()


@torch.no_grad()
def expected_logprobs(reference, tokens=PROMPT):
    return reference(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def gap(first, second):
    return float((first - second).abs().max())
