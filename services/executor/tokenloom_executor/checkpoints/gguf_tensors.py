"""A GGUF file's tensors, under transformers' names and in its layout."""

import math
from collections.abc import Sequence

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tokenloom.internal.gguf_file import GgufFile
from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.checkpoints.interface import (
    Blocks,
    Checkpoint,
    Entry,
    Listing,
    is_finite,
    match_listings,
)
from tokenloom_executor.checkpoints.quantization import from_ggml
from tokenloom_kernels.blocks import BLOCK_BYTES

FLOAT_TYPES: dict[int, torch.dtype] = {
    GgmlType.F32: torch.float32,
    GgmlType.F16: torch.float16,
    GgmlType.BF16: torch.bfloat16,
}
_QUANTIZED_NAMES = "Q8_0 Q5_0 Q5_1 Q4_0 Q4_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
_QUANTIZED_TYPES = {GgmlType[name] for name in _QUANTIZED_NAMES.split()}
# These are settings, and `gguf_config` reads them.
_ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def read_stored(file: GgufFile, name: str) -> Tensor | Blocks:
    info, listing = file.tensors[name], _checked_listing(file, name)
    data = torch.empty(_byte_shape(file, name), dtype=torch.uint8)
    try:
        with file.path.open("rb") as stream:
            stream.seek(info.offset)
            if stream.readinto(data.numpy().data) != data.numel():
                raise listing.error("was cut short while it was read")
    except OSError as error:
        raise listing.error(f"can't be read: {error.strerror}") from error
    stored: Tensor | Blocks
    if info.ggml_type in FLOAT_TYPES:
        stored = floats = data.view(FLOAT_TYPES[info.ggml_type])
    else:
        stored = from_ggml(data, GgmlType(info.ggml_type))
        floats = stored.data.view(torch.float16)[:, :: BLOCK_BYTES[stored.format] // 2]
    if not is_finite(floats):
        raise listing.error("holds NaN or infinity")
    return stored


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile, config: Config) -> None:
        self._file = file
        self._config = config
        self._architecture = file.metadata["general.architecture"]
        self._listings = {
            name: _checked_listing(file, name) for name in file.tensors if name not in _ROTARY_TENSORS
        }
        layers = config.integer("num_hidden_layers")
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self._architecture.upper()], layers)

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._listings

    def check(self, entries: Sequence[Entry]) -> None:
        wanted = {self._stored_name(entry.name): entry.shape for entry in entries}
        match_listings(self._file.path, self._listings, wanted)

    def read(self, entry: Entry) -> Tensor | Blocks:
        stored = read_stored(self._file, self._stored_name(entry.name))
        if self._architecture == "llama" and (".q_proj." in entry.name or ".k_proj." in entry.name):
            # llama.cpp rotates neighbouring elements, where we pair a head's two halves.
            pairs = self._config.integer("head_dim") // 2
            order = torch.arange(entry.shape[0]).view(-1, pairs, 2).transpose(1, 2).flatten()
            return stored[order] if isinstance(stored, Tensor) else Blocks(stored.data[order], stored.format)
        if self._architecture == "gemma3" and entry.name.endswith("norm.weight"):
            # The converter has already added the 1 that Gemma's norms add to their weights.
            assert isinstance(stored, Tensor)
            return stored.float() - 1
        return stored

    def _stored_name(self, name: str) -> str:
        spellings = (prefix + name for prefix in ("model.", "transformer.", ""))
        found = (self._names.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        return next(filter(None, found), name)


def _byte_shape(file: GgufFile, name: str) -> tuple[int, ...]:
    info = file.tensors[name]
    return gguf.quant_shape_to_byte_shape(info.shape, GgmlType(info.ggml_type))


def _checked_listing(file: GgufFile, name: str) -> Listing:
    info = file.tensors[name]
    listing = Listing(file.path, name, info.shape)
    if info.ggml_type not in FLOAT_TYPES and (info.ggml_type not in _QUANTIZED_TYPES or len(info.shape) != 2):
        kind = next((kind.name for kind in GgmlType if kind == info.ggml_type), info.ggml_type)
        raise listing.error(f"has the unsupported type {kind}")
    if 0 in info.shape or info.shape[-1] % gguf.GGML_QUANT_SIZES[GgmlType(info.ggml_type)][0]:
        raise listing.error(f"has shape {list(info.shape)}, which isn't made of whole blocks")
    if (end := info.offset + math.prod(_byte_shape(file, name))) > file.size:
        raise listing.error(f"ends at byte {end}, but the file is truncated at {file.size}")
    return listing
