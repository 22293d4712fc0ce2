"""A transformers checkpoint: model.safetensors, or the shards that an index lists."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.weights.checkpoint import Checkpoint, Listing, TensorSpec, bare_name, match_listings

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# A buffer that older releases of transformers saved.
_UNUSED = r"rotary_emb\.inv_freq$"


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
            if header.get_dtype() not in _FLOAT_TYPES:
                raise listing.error(f"has type {header.get_dtype()}, not one of {', '.join(_FLOAT_TYPES)}")
            yield listing


def read_tensor(listing: Listing, file: Any) -> Tensor:
    tensor: Tensor = file.get_tensor(listing.name)
    if tensor.dtype is torch.float64:
        tensor = tensor.float()
    listing.require_finite(tensor)
    return tensor


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles, unused: str | None) -> None:
        whole = files.find(_WHOLE)
        shards = [whole] if whole else _find_shards(files)
        self._source = whole or files.require(_INDEX)
        self._listings: dict[str, Listing] = {}
        for path in shards:
            with open_safetensors(path) as file:
                names = map(bare_name, file.keys())
                self.skipped = [
                    *self.skipped,
                    *(name for name in names if unused and re.search(unused, name)),
                ]
                for listing in list_tensors(path, file, unused):
                    first = self._listings.setdefault(bare_name(listing.name), listing)
                    if first is not listing:
                        raise listing.error(f"is also in {first.path.name}")

    def has(self, name: str) -> bool:
        return name in self._listings

    def check(self, specs: Sequence[TensorSpec]) -> None:
        shapes = {spec.name: spec.shape for spec in specs}
        shapes |= {s.name: (*s.shape[:-2], s.shape[-1], s.shape[-2]) for s in specs if s.transposed}
        match_listings(self._source, self._listings, shapes)

    def read(self, spec: TensorSpec) -> Tensor:
        listing = self._listings[spec.name]
        with open_safetensors(listing.path) as file:
            tensor = read_tensor(listing, file)
        return tensor.mT.contiguous() if spec.transposed else tensor


def _find_shards(files: ModelFiles) -> list[Path]:
    index = files.read_json(_INDEX)
    if index is None:
        raise files.lacks(f"{_WHOLE} or {_INDEX}", "; pickled weights are never loaded")
    weight_map = index.get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and re.fullmatch(r"\w[\w .+-]*", name) for name in names):
        raise StartupError(f"{files.require(_INDEX)}: weight_map must name a file beside it for each tensor")
    return [files.require(name) for name in sorted(set(names))]
