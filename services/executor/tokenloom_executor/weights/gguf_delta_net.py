"""Gated DeltaNet's tensors in a GGUF file.

llama.cpp's converter orders the value heads so that the key heads serve them in turn, where a checkpoint has
each key head's together. It also stores the rates of decay themselves, in place of their logarithms.
"""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenloom_common.gguf_file import GgufFile
from tokenloom_executor.weights.checkpoint import Part, QuantizedMatrix, TensorSpec
from tokenloom_executor.weights.gguf_tensors import GgufCheckpoint, GgufDialect

NAMES = {
    rf"layers\.(\d+)\.{ours}": rf"blk.\1.{theirs}"
    for ours, theirs in {
        r"linear_attn\.in_proj_qkv\.weight": "attn_qkv.weight",
        r"linear_attn\.in_proj_z\.weight": "attn_gate.weight",
        r"linear_attn\.in_proj_b\.weight": "ssm_beta.weight",
        r"linear_attn\.in_proj_a\.weight": "ssm_alpha.weight",
        r"linear_attn\.dt_bias": "ssm_dt.bias",
        r"linear_attn\.A_log": "ssm_a",
        r"post_attention_layernorm\.weight": "post_attention_norm.weight",
    }.items()
}


class DeltaNetCheckpoint(GgufCheckpoint):
    def __init__(self, file: GgufFile, dialect: GgufDialect, config: dict[str, Any]) -> None:
        super().__init__(file, dialect, config)
        # Where each value head is in the file.
        self._places = torch.arange(config["linear_num_value_heads"]).view(-1, config["linear_num_key_heads"])
        self._places, self._value_size = self._places.T.flatten(), config["linear_value_head_dim"]

    def read(self, spec: TensorSpec, part: Part) -> Tensor | QuantizedMatrix:
        name = spec.name.partition("linear_attn.")[2].removesuffix(".weight")
        if name == "norm":
            # The one norm to whose weight nothing is added.
            return self._read_vector(spec, part) + self._dialect.norm_offset
        if name in ("A_log", "dt_bias"):
            vector = self._read_vector(spec, Part.whole(spec.shape)).flatten()[self._places]
            if name == "A_log":
                vector = vector.double().neg().log().clamp(min=-100).float()
                self._listings[self._stored_name(spec.name)].require_finite(vector)
            return part.of(vector)
        if not name or self._places.equal(torch.arange(len(self._places))):
            return super().read(spec, part)
        size = 1 if name in ("in_proj_a", "in_proj_b") else self._value_size
        if name == "out_proj":
            return self._read_by_head(spec, part, size)
        # The values come after any queries and keys.
        first = spec.shape[0] - len(self._places) * size
        values = first + self._places[:, None] * size + torch.arange(size)
        return super().read(
            spec, replace(part, rows=torch.cat([torch.arange(first), values.flatten()])[part.rows])
        )

    def _joined_name(self, name: str) -> str:
        name = re.sub(r"\.attn_(qkv|gate)\.", ".attn_qkv_gate.", name)
        return super()._joined_name(re.sub(r"\.ssm_(beta|alpha)\.", ".ssm_beta_alpha.", name))

    def _read_vector(self, spec: TensorSpec, part: Part) -> Tensor:
        vector = super().read(spec, part)
        assert isinstance(vector, Tensor)
        return vector

    def _read_by_head(self, spec: TensorSpec, part: Part, size: int) -> Tensor | QuantizedMatrix:
        """A format whose blocks are longer than a head comes as Q8_0."""
        read, places = super().read, self._places[part.columns.start // size : part.columns.stop // size]
        heads = [read(spec, Part(part.rows, range(n * size, (n + 1) * size))) for n in places.tolist()]
        data = torch.cat([head.data for head in heads], 1)
        return data if isinstance(heads[0], Tensor) else replace(heads[0], data=data)
