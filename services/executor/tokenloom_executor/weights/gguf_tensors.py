"""A GGUF file's tensors, under transformers' names and in its layout."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tokenloom_common.gguf_file import GgufFile
from tokenloom_executor.weights.checkpoint import (
    Checkpoint,
    Listing,
    QuantizedMatrix,
    TensorSpec,
    match_listings,
)
from tokenloom_executor.weights.quantization import from_ggml
from tokenloom_kernels.blocks import BLOCK_BYTES

FLOAT_TYPES: dict[int, torch.dtype]
FLOAT_TYPES = {GgmlType.F32: torch.float32, GgmlType.F16: torch.float16, GgmlType.BF16: torch.bfloat16}
_QUANTIZED_NAMES = "Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
_QUANTIZED_TYPES = {GgmlType[name] for name in _QUANTIZED_NAMES.split()}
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


def read_stored(file: GgufFile, name: str) -> Tensor | QuantizedMatrix:
    info, listing = file.tensors[name], _checked_listing(file, name)
    data = torch.empty(_byte_shape(file, name), dtype=torch.uint8)
    try:
        with file.path.open("rb") as stream:
            stream.seek(info.offset)
            if stream.readinto(data.numpy().data) != data.numel():
                raise listing.error("was cut short while it was read")
    except OSError as error:
        raise listing.error(f"can't be read: {error.strerror}") from error
    stored: Tensor | QuantizedMatrix
    if info.ggml_type in FLOAT_TYPES:
        stored = floats = data.view(FLOAT_TYPES[info.ggml_type])
    else:
        stored = from_ggml(data.flatten(0, -2), GgmlType(info.ggml_type))
        floats = stored.data.view(torch.float16)[:, :: BLOCK_BYTES[stored.format] // 2]
    listing.require_finite(floats)
    return stored


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, dialect: GgufDialect, config: dict[str, Any]) -> None:
        self._file, self._dialect, self._head_size = file, dialect, config["head_dim"]
        first = config["num_hidden_layers"]
        extra = tuple(f"blk.{first + n}." for n in range(config["num_nextn_predict_layers"]))
        self.skipped = [name for name in file.tensors if name.startswith(extra)]
        unused = {*_ROTARY_TENSORS, *self.skipped}
        self._listings = {name: _checked_listing(file, name) for name in file.tensors if name not in unused}
        # Where the file has joined q, k and v: each one's tensor and rows. `check` finds them.
        self._parts: dict[str, tuple[str, slice]] = {}
        architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[dialect.architecture]
        self._names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._listings

    def check(self, specs: Sequence[TensorSpec]) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        for spec in specs:
            name, shape = self._stored_name(spec.name), spec.shape
            joined = re.sub(r"\.attn_[qkv]\.", ".attn_qkv.", name)
            if name not in self._listings and joined in self._listings:
                first = shapes.get(joined, (0,))[0]
                name, shape = joined, (first + shape[0], *shape[1:])
                self._parts[spec.name] = name, slice(first, shape[0])
            # The converter drops axes of length 1.
            squeezed = tuple(length for length in shape if length > 1)
            shapes[name] = (
                squeezed if name in self._listings and self._listings[name].shape == squeezed else shape
            )
        match_listings(self._file.path, self._listings, shapes)

    def read(self, spec: TensorSpec) -> Tensor | QuantizedMatrix:
        name, rows = self._parts.get(spec.name) or (self._stored_name(spec.name), slice(None))
        stored = read_stored(self._file, name)
        stored = (
            stored[rows].view(spec.shape)
            if isinstance(stored, Tensor)
            else replace(stored, data=stored.data[rows])
        )
        if self._dialect.interleaved_rotary and (".q_proj." in spec.name or ".k_proj." in spec.name):
            order = torch.arange(spec.shape[0]).view(-1, self._head_size // 2, 2).transpose(1, 2).flatten()
            return stored[order] if isinstance(stored, Tensor) else replace(stored, data=stored.data[order])
        if self._dialect.norm_offset and spec.name.endswith("norm.weight"):
            assert isinstance(stored, Tensor)
            return stored.float() - self._dialect.norm_offset
        return stored

    def _stored_name(self, name: str) -> str:
        for pattern, stored in (*self._dialect.names.items(), *_NAMES.items()):
            if match := re.fullmatch(pattern, name):
                return match.expand(stored)
        spellings = (prefix + name for prefix in ("model.", "transformer.", ""))
        found = (self._names.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        return next(filter(None, found), name)


def _byte_shape(file: GgufFile, name: str) -> tuple[int, ...]:
    info = file.tensors[name]
    return gguf.quant_shape_to_byte_shape(info.shape, GgmlType(info.ggml_type))


def _checked_listing(file: GgufFile, name: str) -> Listing:
    info = file.tensors[name]
    listing = Listing(file.path, name, info.shape)
    if info.ggml_type not in FLOAT_TYPES and (info.ggml_type not in _QUANTIZED_TYPES or len(info.shape) < 2):
        kind = next((kind.name for kind in GgmlType if kind == info.ggml_type), info.ggml_type)
        raise listing.error(f"has the unsupported type {kind}")
    if 0 in info.shape or info.shape[-1] % gguf.GGML_QUANT_SIZES[GgmlType(info.ggml_type)][0]:
        raise listing.error(f"has shape {list(info.shape)}, which isn't made of whole blocks")
    if (end := info.offset + math.prod(_byte_shape(file, name))) > file.size:
        raise listing.error(f"ends at byte {end}, but the file is truncated at {file.size}")
    return listing
