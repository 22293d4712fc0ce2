"""A GGUF file's tensors, under transformers' names and in its layout."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf
import torch
from torch import Tensor

from tokenloom_common.gguf_file import GgufFile
from tokenloom_executor.weights.checkpoint import (
    Checkpoint,
    Part,
    QuantizedMatrix,
    TensorSpec,
    match_listings,
)
from tokenloom_executor.weights.gguf_types import held_bytes, list_tensor, read_part, read_vector
from tokenloom_executor.weights.quantization import format_of

# These are settings, and `gguf_config` reads them.
_ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# What the gguf package's own table lacks. Early files hold their experts one by one.
_NAMES = {
    r"layers\.(\d+)\.(?:\w+\.)?experts\.(\w+)_proj\.(\w+)": r"blk.\1.ffn_\2_exps.\3",
    r"layers\.(\d+)\.(?:\w+\.)?experts\.(\d+)\.(\w+)_proj\.weight": r"blk.\1.ffn_\3.\2.weight",
    r"layers\.(\d+)\..*\.e_score_correction_bias": r"blk.\1.exp_probs_b.bias",
    r"layers\.(\d+)\.self_attn\.sinks": r"blk.\1.attn_sinks.weight",
}


@dataclass(frozen=True)
class GgufDialect:
    """What llama.cpp's converter does to one family's checkpoints."""

    architecture: str
    # It reorders the rows of q and k to rotate neighbouring elements, where we pair a head's two halves.
    interleaved_rotary: bool = False
    partial_rotary: bool = False
    # It has already added this to the norms' weights.
    norm_offset: float = 0.0
    epsilon_key: str = "attention.layer_norm_rms_epsilon"
    # Metadata that goes into the config as it is: from its key without the architecture, to the config's.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Patterns for tensors' bare names, and what the file calls those tensors.
    names: Mapping[str, str] = field(default_factory=dict)
    # From the config that `gguf_config` made, to the keys that the family needs besides. That config also
    # has the file's "metadata" and "tensors".
    adjust: Callable[[dict[str, Any]], dict[str, Any]] = lambda _: {}
    # For a converter that does more than these fields can say.
    reader: "type[GgufCheckpoint] | None" = None


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, dialect: GgufDialect, config: dict[str, Any]) -> None:
        self._file, self._dialect, self._head_size = file, dialect, config["head_dim"]
        first = config["num_hidden_layers"]
        extra = tuple(f"blk.{first + n}." for n in range(config["num_nextn_predict_layers"]))
        self.skipped = [name for name in file.tensors if name.startswith(extra)]
        unused = {*_ROTARY_TENSORS, *self.skipped}
        self._listings = {name: list_tensor(file, name) for name in file.tensors if name not in unused}
        # Where the file has joined q, k and v: each one's tensor and first row. `check` finds them.
        self._parts: dict[str, tuple[str, int]] = {}
        architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[dialect.architecture]
        self._names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._listings

    def check(self, specs: Sequence[TensorSpec]) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        for spec in specs:
            name, shape = self._stored_name(spec.name), spec.shape
            joined = self._joined_name(name)
            if name not in self._listings and joined in self._listings:
                first = shapes.get(joined, (0,))[0]
                name, shape = joined, (first + shape[0], *shape[1:])
                self._parts[spec.name] = name, first
            # The converter drops axes of length 1.
            squeezed = tuple(length for length in shape if length > 1)
            shapes[name] = (
                squeezed if name in self._listings and self._listings[name].shape == squeezed else shape
            )
        match_listings(self._file.path, self._listings, shapes)

    def stored_bytes(self, specs: Sequence[TensorSpec]) -> int:
        return sum(map(held_bytes, self._listings.values()))

    def read(self, spec: TensorSpec, part: Part) -> Tensor | QuantizedMatrix:
        name, first = self._parts.get(spec.name) or (self._stored_name(spec.name), 0)
        # A vector's elements are reordered as a matrix's rows are.
        is_vector, rows = (
            len(spec.shape) == 1,
            torch.arange(spec.shape[0]) if len(spec.shape) == 1 else part.rows,
        )
        if self._dialect.interleaved_rotary and (".q_proj." in spec.name or ".k_proj." in spec.name):
            rows = (
                torch.arange(spec.shape[0]).view(-1, self._head_size // 2, 2).transpose(1, 2).flatten()[rows]
            )
        listing = self._listings[name]
        if not is_vector:
            stored = read_part(listing, spec.shape[-1], Part(rows + first, part.columns))
            if (format := format_of(stored)) and format.name != listing.kind:
                self.note_widening(listing.kind, format.name)
            return stored
        vector = read_vector(listing)[rows + first]
        if self._dialect.norm_offset and spec.name.endswith("norm.weight"):
            vector = vector - self._dialect.norm_offset
        return part.of(vector)

    def _joined_name(self, name: str) -> str:
        return re.sub(r"\.attn_[qkv]\.", ".attn_qkv.", name)

    def _stored_name(self, name: str) -> str:
        for pattern, stored in (*self._dialect.names.items(), *_NAMES.items()):
            if match := re.fullmatch(pattern, name):
                return match.expand(stored)
        spellings = (prefix + name for prefix in ("model.", "transformer.", ""))
        found = (self._names.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        return next(filter(None, found), name)
