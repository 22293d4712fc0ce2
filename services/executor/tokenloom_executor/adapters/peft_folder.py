"""Reads a PEFT LoRA folder. An adapter is applied in full or refused."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tokenloom.internal.failures import RequestError
from tokenloom.internal.model_files import ModelFiles
from tokenloom.internal.startup import StartupError
from tokenloom_executor.adapters.directory import CONFIG_FILE, WEIGHTS_FILE
from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.checkpoints.interface import Listing, bare_name, match_listings
from tokenloom_executor.checkpoints.safetensors_files import list_tensors, open_safetensors, read_tensor
from tokenloom_executor.models.interface import Site

MAX_RANK = 256
_UNSUPPORTED = (
    "modules_to_save use_dora lora_bias layer_replication trainable_token_indices target_parameters "
    "alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config"
)
# The others change the base model's weights as well.
_PLAIN_INITIALIZATIONS = ("gaussian", "eva", "orthogonal", "mica")
_TENSOR_NAME = re.compile(r"(.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Pair:
    site: Site
    # Tensors' names: [rank, inputs] and [outputs, rank].
    down: str
    up: str
    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    settings: Mapping[str, Any]
    pairs: list[Pair]
    # float32, under the names that the file gives them.
    tensors: dict[str, Tensor]


def read_lora(folder: Path, sites: Mapping[str, Site], max_elements: int) -> Lora:
    try:
        config = Config(str(folder / CONFIG_FILE), ModelFiles(str(folder)).read_json(CONFIG_FILE) or {})
        _check_settings(config)
        path = folder / WEIGHTS_FILE
        if not path.is_file():
            raise StartupError(f"{path} is missing; pickled weights are never loaded")
        with open_safetensors(path) as file:
            listings = {listing.name: listing for listing in list_tensors(path, file)}
            pairs = _match_pairs(config, path, listings, sites)
            if sum(pair.rank * (pair.site.inputs + pair.site.outputs) for pair in pairs) > max_elements:
                raise StartupError(f"{path} needs more memory than --adapter-megabytes allows")
            tensors = {name: read_tensor(listing, file).float() for name, listing in listings.items()}
    except StartupError as error:
        # The caller knows the adapter by its name, and has no business with the directory's path.
        message = str(error).replace(f"{folder.parent}{os.sep}", "")
        raise RequestError("BAD_ADAPTER", message, adapter=folder.name) from error
    return Lora(config.values, pairs, tensors)


def _check_settings(config: Config) -> None:
    config.choice("peft_type", ["LORA"])
    # `bias` trains nothing in most families. Where it does, the biases are in the file, and refused there.
    config.refuse(*_UNSUPPORTED.split())
    if isinstance(config.values.get("init_lora_weights"), str):
        config.choice("init_lora_weights", _PLAIN_INITIALIZATIONS)


def _match_pairs(
    config: Config, path: Path, listings: Mapping[str, Listing], sites: Mapping[str, Site]
) -> list[Pair]:
    pairs: dict[str, Pair] = {}
    for listing in listings.values():
        match = _TENSOR_NAME.fullmatch(listing.name)
        if match is None or (name := bare_name(match[1])) not in sites:
            raise listing.error("isn't a LoRA matrix of any of this model's attention or MLP projections")
        module = match[1].removeprefix("base_model.model.")
        section, key = _setting_for(module, config, "rank_pattern", "r")
        rank = section.integer(key, 8, most=MAX_RANK)
        section, key = _setting_for(module, config, "alpha_pattern", "lora_alpha")
        scale = section.number(key, 8) / (rank**0.5 if config.flag("use_rslora") else rank)
        pairs[name] = Pair(sites[name], f"{match[1]}.lora_A.weight", f"{match[1]}.lora_B.weight", rank, scale)
    if not pairs:
        raise StartupError(f"{path} holds no LoRA matrices")
    downs = {pair.down: (pair.rank, pair.site.inputs) for pair in pairs.values()}
    match_listings(
        path, listings, downs | {pair.up: (pair.site.outputs, pair.rank) for pair in pairs.values()}
    )
    for name in _surely_targeted(config, sites):
        if name not in pairs:
            raise StartupError(f"{path} has nothing for {name}, which it targets: is it for another model?")
    return sorted(pairs.values(), key=lambda pair: pair.site.index)


def _setting_for(module: str, config: Config, patterns: str, general: str) -> tuple[Config, str]:
    """The first pattern that matches the end of the module's name overrides the general setting."""
    section = config.section(patterns)
    for pattern in section.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return section, pattern
        except re.error as error:
            raise section.error(pattern, f"isn't a regular expression: {error}") from error
    return config, general


def _surely_targeted(config: Config, sites: Mapping[str, Site]) -> list[str]:
    """Catches an adapter for a model of the same width and fewer layers, whose every tensor fits."""
    targets = config.values.get("target_modules")
    if not isinstance(targets, list) or config.has("layers_to_transform") or config.has("exclude_modules"):
        return []
    endings = tuple(f".{bare_name(str(target))}" for target in targets)
    return [name for name in sites if f".{name}".endswith(endings)]
