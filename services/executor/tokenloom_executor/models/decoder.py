"""The one transformer that every family's Blueprint is run by."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from tokenloom_executor.models.blueprint import Blueprint, LayerPlan, Matrix
from tokenloom_executor.models.interface import Model, Shape, Site
from tokenloom_executor.models.packing import Packer
from tokenloom_executor.models.sharding import Shard
from tokenloom_kernels.interface import Batch, Heads, Kernels, Norm, Weight


@dataclass(frozen=True)
class _Projection:
    weight: Weight
    # The site of each matrix that was joined into `weight`, and its columns of the result.
    parts: tuple[tuple[int, slice], ...]


@dataclass(frozen=True)
class _Layer:
    heads: Heads
    rotary: Tensor | None
    attention_norm: Norm
    qkv: _Projection
    head_norms: tuple[Norm, Norm] | None
    attention_out: _Projection
    mlp_norm: Norm
    mlp_in: _Projection
    mlp_out: _Projection
    output_norms: tuple[Norm, Norm] | None


class Decoder(Model):
    def __init__(self, blueprint: Blueprint, packer: Packer, kernels: Kernels, shard: Shard | None) -> None:
        self._shard = shard
        # A CUDA graph can hold a collective, but the CPU's recordings hold only its own kernels.
        self.recordable = shard is None or kernels.device.type == "cuda"
        self._blueprint = blueprint
        self._kernels = kernels
        self.shape = Shape(
            vocab_size=blueprint.embedding.outputs,
            hidden_size=blueprint.embedding.inputs,
            layers=len(blueprint.layers),
            heads=replace(blueprint.layers[0].heads, window=None),
            context_length=blueprint.context_length,
        )
        matrices = [matrix for layer in blueprint.layers for matrix in layer.matrices]
        self.sites = {m.name: Site(index, m.inputs, m.outputs) for index, m in enumerate(matrices)}
        # The largest tensors go first, while there is room for the copies that packing makes.
        self._embedding, self._head = packer.embedding_and_head(blueprint)
        self._positions = packer.table(blueprint.positions) if blueprint.positions else None
        rotaries = {layer.rotary for layer in blueprint.layers if layer.rotary}
        self._tables = {each: each.table(blueprint.context_length).to(kernels.device) for each in rotaries}
        self._layers = [self._load_layer(layer, packer) for layer in blueprint.layers]
        self._final_norm = packer.norm(blueprint.final_norm, self.shape.hidden_size, blueprint.norms)
        self.weight_format = packer.formats.most_common(1)[0][0].name.lower()

    def embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(self._embedding, tokens, self._blueprint.embedding_scale)

    def forward(self, inputs: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        kernels = self._kernels
        # Each block's output joins the residual, `inputs`, inside the next norm.
        update = kernels.embed(self._positions, batch.positions) if self._positions else None
        for index, layer in enumerate(self._layers):
            update = self._attend(
                kernels.norm(inputs, layer.attention_norm, update), layer, batch, cache[index]
            )
            update = self._feed_forward(kernels.norm(inputs, layer.mlp_norm, update), layer, batch)
        return kernels.norm(inputs, self._final_norm, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.logits(hidden, self._head)

    def key_frequencies(self) -> Tensor | None:
        by_layer = [layer.rotary.frequencies for layer in self._blueprint.layers if layer.rotary]
        return torch.tensor(by_layer, dtype=torch.float64) if by_layer else None

    def _attend(self, x: Tensor, layer: _Layer, batch: Batch, cache: Tensor) -> Tensor:
        kernels, heads = self._kernels, layer.heads
        qkv = self._project(x, layer.qkv, batch)
        kernels.rotate_and_store(qkv, layer.rotary, cache, batch, heads, layer.head_norms)
        attended = kernels.attend(qkv[:, : heads.queries * heads.size], cache, batch, heads)
        output = self._add_up(self._project(attended, layer.attention_out, batch))
        return kernels.norm(output, layer.output_norms[0]) if layer.output_norms else output

    def _feed_forward(self, x: Tensor, layer: _Layer, batch: Batch) -> Tensor:
        gated = layer.mlp_in.weight.outputs != layer.mlp_out.weight.inputs
        inner = self._kernels.activate(
            self._project(x, layer.mlp_in, batch), self._blueprint.activation, gated
        )
        output = self._add_up(self._project(inner, layer.mlp_out, batch))
        return self._kernels.norm(output, layer.output_norms[1]) if layer.output_norms else output

    def _project(self, x: Tensor, projection: _Projection, batch: Batch) -> Tensor:
        y = self._kernels.linear(x, projection.weight)
        if batch.adapters is not None:
            for site, columns in projection.parts:
                self._kernels.add_adapters(y[:, columns], x, batch.adapters, site)
        return y

    def _add_up(self, partial: Tensor) -> Tensor:
        if self._shard is not None:
            self._shard.add_up(partial)
        return partial

    def _load_layer(self, plan: LayerPlan, packer: Packer) -> _Layer:
        hidden, style = self.shape.hidden_size, self._blueprint.norms

        def projection(*parts: Matrix) -> _Projection:
            ends = zip(parts, accumulate(part.outputs for part in parts), strict=True)
            sites = tuple((self.sites[part.name].index, slice(end - part.outputs, end)) for part, end in ends)
            return _Projection(packer.linear(*parts), sites)

        def pair(names: tuple[str, str] | None, size: int) -> tuple[Norm, Norm] | None:
            return names and (packer.norm(names[0], size, style), packer.norm(names[1], size, style))

        return _Layer(
            heads=plan.heads,
            rotary=self._tables[plan.rotary] if plan.rotary else None,
            attention_norm=packer.norm(plan.attention_norm, hidden, style),
            qkv=projection(*plan.qkv),
            head_norms=pair(plan.head_norms, plan.heads.size),
            attention_out=projection(plan.attention_out),
            mlp_norm=packer.norm(plan.mlp_norm, hidden, style),
            mlp_in=projection(*plan.mlp_in),
            mlp_out=projection(plan.mlp_out),
            output_norms=pair(plan.output_norms, hidden),
        )
