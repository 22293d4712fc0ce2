"""The tables at both ends of a model."""

import torch
from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope
from tokenloom_executor.weights.checkpoint import Checkpoint, TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.interface import ProductUse, WeightFormat


class TokenEmbedding(Layer):
    """The input embedding and the output layer, `lm_head`. If `tied`, a checkpoint needs only one."""

    def __init__(
        self,
        scope: Scope,
        vocab_size: int,
        hidden_size: int,
        tied: bool,
        scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        super().__init__(scope)
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self._tied, self._scale = tied, scale
        self._logit_scale, self._logit_cap = logit_scale, logit_cap

    def make_head_optional(self, checkpoint: Checkpoint) -> bool:
        """For a model that needn't generate. Returns whether it has an output layer all the same."""
        has_head = self._tied or checkpoint.has("lm_head.weight")
        self._tied = self._tied or not has_head
        return has_head

    def tensors(self, checkpoint: Checkpoint) -> list[TensorSpec]:
        shape = self.vocab_size, self.hidden_size
        both = [TensorSpec(f"{name}.weight", shape) for name in (self.name, "lm_head")]
        return [spec for spec in both if not self._tied or checkpoint.has(spec.name)] or both[:1]

    def load(self, loader: WeightLoader) -> None:
        # Four bits in the output layer cost far more accuracy than they save memory.
        format = loader.format and WeightFormat.Q8_0
        tables = [loader.matrix(spec, format) for spec in self.tensors(loader.checkpoint)]
        if self._tied and len(tables) == 2 and torch.equal(tables[0].data, tables[1].data):
            del tables[1]
        # Popping frees each table as soon as it is packed.
        packed = [loader.pack(tables.pop(0)) for _ in range(len(tables))]
        self._embedding, self._head = packed[0], packed[-1]

    def products(self) -> list[ProductUse]:
        return [ProductUse(self._head, logits=True)]

    def __call__(self, tokens: Tensor) -> Tensor:
        """[rows, hidden_size]: what transformers takes as `inputs_embeds`."""
        return self.kernels.embed(self._embedding, tokens, self._scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab_size]."""
        logits = self.kernels.logits(hidden, self._head)
        if self._logit_scale != 1 or self._logit_cap:
            self.kernels.scale_logits(logits, self._logit_scale, self._logit_cap)
        return logits


class PositionEmbedding(Layer):
    """A learned vector for each position, or for each type of token."""

    def __init__(self, scope: Scope, positions: int, hidden_size: int) -> None:
        super().__init__(scope)
        self.specs = [TensorSpec(f"{self.name}.weight", (positions, hidden_size))]

    def load(self, loader: WeightLoader) -> None:
        self._table = loader.pack(loader.matrix(self.specs[0], None))

    def __call__(self, positions: Tensor) -> Tensor:
        return self.kernels.embed(self._table, positions)
