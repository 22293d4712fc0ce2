"""A transformers checkpoint: model.safetensors, or the shards that an index lists."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.weights.checkpoint import (
    Checkpoint,
    Listing,
    Part,
    QuantizedMatrix,
    TensorSpec,
    bare_name,
    match_listings,
)
from tokenloom_executor.weights.packed_matrices import DTYPES, PackedMatrix
from tokenloom_executor.weights.quantization import format_of
from tokenloom_executor.weights.quantization_config import FLOATS, Packing
from tokenloom_executor.weights.stored import Stored
from tokenloom_kernels.interface import WeightFormat

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# A buffer that older releases of transformers saved.
_UNUSED = r"rotary_emb\.inv_freq$"
# For engines that quantize the activations and the KV cache too, and a record of a shape that is known.
_UNUSED_IF_QUANTIZED = (
    r"(\.weight_shape|[._](input|output|activation|[qkv]|kv)_(scale|zero_point)|\.input_scale_ub)$"
)
_MAX_HEADER_BYTES = 100 << 20


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        # A mapped file would count as resident memory, and kill the process if it were cut short.
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"{path} is truncated, or isn't safetensors: {reason}") from error


def list_tensors(path: Path, file: Any, unused: str | None) -> Iterator[Listing]:
    for name in file.keys():  # noqa: SIM118
        if not re.search(f"{_UNUSED}|{unused or _UNUSED}", bare_name(name)):
            header = file.get_slice(name)
            listing = Listing(path, name, tuple(header.get_shape()))
            if header.get_dtype() not in FLOATS:
                raise listing.error(f"has type {header.get_dtype()}, not one of {', '.join(FLOATS)}")
            yield listing


def read_tensor(listing: Listing, file: Any) -> Tensor:
    tensor: Tensor = file.get_tensor(listing.name)
    if tensor.dtype is torch.float64:
        tensor = tensor.float()
    listing.require_finite(tensor)
    return tensor


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles, unused: str | None, packings: Sequence[Packing] = ()) -> None:
        whole = files.find(_WHOLE)
        shards = [whole] if whole else _find_shards(files)
        self._source, self._packings = whole or files.require(_INDEX), packings
        self._tensors: dict[str, Stored] = {}
        # The quantized ones, which `check` finds.
        self._matrices: dict[str, PackedMatrix] = {}
        skipped: list[str] = []
        self.skipped = skipped
        for stored in (stored for path in shards for stored in _read_header(path)):
            name = bare_name(stored.name)
            if unused and re.search(unused, name):
                skipped.append(name)
            elif re.search(_UNUSED, name) or (packings and re.search(_UNUSED_IF_QUANTIZED, name)):
                continue
            elif (first := self._tensors.setdefault(name, stored)) is not stored:
                raise stored.error(f"is also in {first.path.name}")

    def has(self, name: str) -> bool:
        return name in self._tensors or bool(self._readings(TensorSpec(name, ())))

    def check(self, specs: Sequence[TensorSpec]) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        for spec in specs:
            stored = self._tensors.get(spec.name)
            readings = (
                [] if len(spec.shape) < 2 or (stored and stored.kind in FLOATS) else self._readings(spec)
            )
            if readings:
                self._matrices[spec.name] = matrix = max(readings, key=PackedMatrix.fit)
                shapes |= matrix.shapes()
                continue
            if stored:
                stored.require_kind(FLOATS)
            shapes[spec.name] = (*spec.shape[:-2], *spec.shape[:-3:-1]) if spec.transposed else spec.shape
        spare = {name for matrix in self._matrices.values() for name in matrix.spare_zeros()} - shapes.keys()
        match_listings(self._source, {k: v for k, v in self._tensors.items() if k not in spare}, shapes)
        for matrix in self._matrices.values():
            matrix.check_kinds()

    def stored_bytes(self, specs: Sequence[TensorSpec]) -> int:
        return sum(stored.size for stored in self._tensors.values())

    def read(self, spec: TensorSpec, part: Part) -> Tensor | QuantizedMatrix:
        if matrix := self._matrices.get(spec.name):
            held = matrix.read(part)
            if (format := format_of(held)) in (None, WeightFormat.Q8_0):
                stored_as = f"{matrix.packing.bits} bits, in groups that aren't runs of 32 inputs"
                self.note_widening(stored_as, format.name if format else "F32")
            return held
        stored = self._tensors[spec.name]
        if spec.transposed:
            tensor = stored.read_transposed(DTYPES[stored.kind], spec.shape[-2:], part.rows, part.columns)
        else:
            tensor = stored.read_matrix(DTYPES[stored.kind], spec.shape[-1], part.rows, part.columns)
        tensor = tensor.float() if tensor.dtype is torch.float64 else tensor
        stored.require_finite(tensor)
        return tensor

    def _readings(self, spec: TensorSpec) -> list[PackedMatrix]:
        """One for each packing whose codes the checkpoint has."""
        matrices = (PackedMatrix(spec, packing, self._tensors) for packing in self._packings)
        return [matrix for matrix in matrices if matrix.name_of(matrix.packing.codes) in self._tensors]


def _read_header(path: Path) -> list[Stored]:
    """The library checks the header, but tells neither where a tensor lies nor which one a cut file lacks."""
    tensors = []
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = entry["data_offsets"]
            tensors.append(
                Stored(path, name, tuple(entry["shape"]), entry["dtype"], 8 + length + start, end - start)
            )
        size = path.stat().st_size
        for stored in tensors:
            stored.require_within(size)
    with open_safetensors(path):
        return tensors


def _find_shards(files: ModelFiles) -> list[Path]:
    index = files.read_json(_INDEX)
    if index is None:
        raise files.lacks(f"{_WHOLE} or {_INDEX}", "; pickled weights are never loaded")
    weight_map = index.get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and re.fullmatch(r"\w[\w .+-]*", name) for name in names):
        raise StartupError(f"{files.require(_INDEX)}: weight_map must name a file beside it for each tensor")
    return [files.require(name) for name in sorted(set(names))]
