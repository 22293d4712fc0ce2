"""Reads a PEFT LoRA folder. All that bears on a request is applied, or the request is refused."""

import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field
from torch import Tensor

from tokenloom_common.failures import RequestError, StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.adapters.directory import CONFIG_FILE, WEIGHTS_FILE
from tokenloom_executor.layers.linear import Site
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.checkpoint import Listing, bare_name, match_listings
from tokenloom_executor.weights.config import Config, ConfigError, Count, Positive, reading
from tokenloom_executor.weights.safetensors_files import list_tensors, open_safetensors, read_tensor

MAX_RANK = 256
_TENSOR_NAME = re.compile(r"(.+)\.lora_[AB]\.weight")
_EXPERT_OR_ROUTER = re.compile(r"\.(experts|router|block_sparse_moe|mlp\.gate|shared_expert_gate)\.")
_NO_EXPERTS = "LoRA on experts and routers isn't supported, only on attention, dense MLPs and shared experts"
T = TypeVar("T")


class _PeftConfig(Config):
    # `bias` trains nothing in most families. Where it does, the biases are in the file, and refused there.
    unsupported = (
        "modules_to_save", "use_dora", "lora_bias", "layer_replication", "trainable_token_indices",
        "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config",
        "kasa_config",
    )  # fmt: skip
    peft_type: Literal["LORA"]
    # The other initializations change the base model's weights as well.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal", "mica", "nora"] = True
    r: Count = 8
    lora_alpha: Positive = 8.0
    rank_pattern: dict[str, Count] = Field(default_factory=dict)
    alpha_pattern: dict[str, Positive] = Field(default_factory=dict)
    use_rslora: bool = False
    target_modules: Any = None
    # How PEFT reaches fused experts and their routers.
    target_parameters: Any = None
    layers_to_transform: Any = None
    exclude_modules: Any = None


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
    # Why its tensors for the vision tower were left out, if they were.
    image_refusal: str = ""


def read_lora(folder: Path, model: Model, max_elements: int) -> Lora:
    """Text never meets the tower, so tensors for it that can't be applied bar only images."""
    try:
        return _read(folder, model.sites, model.unused_tensors, max_elements)
    except RequestError as error:
        if model.tower is None:
            raise
        lora = _read(folder, model.sites, model.tower.own_tensors, max_elements)
        return replace(lora, image_refusal=f"adapter {folder.name!r} takes only text: {error}")


def _read(folder: Path, sites: Mapping[str, Site], unused: str | None, max_elements: int) -> Lora:
    try:
        settings = ModelFiles(str(folder)).read_json(CONFIG_FILE) or {}
        with reading(folder / CONFIG_FILE):
            config = _PeftConfig.parse(settings)
            if config.target_parameters:
                raise ConfigError(
                    f"target_parameters is {reprlib.repr(config.target_parameters)}: {_NO_EXPERTS}"
                )
        path = folder / WEIGHTS_FILE
        if not path.is_file():
            raise StartupError(f"{path} is missing; pickled weights are never loaded")
        with open_safetensors(path) as file, reading(folder / CONFIG_FILE):
            listings = {listing.name: listing for listing in list_tensors(path, file, unused)}
            pairs = _match_pairs(config, path, listings, sites)
            if sum(pair.rank * (pair.site.inputs + pair.site.outputs) for pair in pairs) > max_elements:
                raise StartupError(f"{path} needs more memory than --adapter-megabytes allows")
            tensors = {name: read_tensor(listing, file).float() for name, listing in listings.items()}
    except StartupError as error:
        # The caller knows the adapter by its name, and has no business with the directory's path.
        message = str(error).replace(f"{folder.parent}{os.sep}", "")
        raise RequestError("BAD_ADAPTER", message, adapter=folder.name) from error
    return Lora(settings, pairs, tensors)


def _match_pairs(
    config: _PeftConfig, path: Path, listings: Mapping[str, Listing], sites: Mapping[str, Site]
) -> list[Pair]:
    pairs: dict[str, Pair] = {}
    for listing in listings.values():
        match = _TENSOR_NAME.fullmatch(listing.name)
        if match is None or (name := bare_name(match[1])) not in sites:
            if _EXPERT_OR_ROUTER.search(listing.name):
                raise listing.error(f"can't be applied: {_NO_EXPERTS}")
            raise listing.error("isn't a LoRA matrix of any of this model's attention or MLP projections")
        module = match[1].removeprefix("base_model.model.")
        if (rank := _override(module, config.rank_pattern, config.r)) > MAX_RANK:
            raise ConfigError(f"r must be at most {MAX_RANK}, and is {rank} for {module}")
        alpha = _override(module, config.alpha_pattern, config.lora_alpha)
        scale = alpha / (rank**0.5 if config.use_rslora else rank)
        pairs[name] = Pair(sites[name], f"{match[1]}.lora_A.weight", f"{match[1]}.lora_B.weight", rank, scale)
    if not pairs:
        raise StartupError(f"{path} holds no LoRA matrices")
    downs = {pair.down: (pair.rank, pair.site.inputs) for pair in pairs.values()}
    ups = {pair.up: (pair.site.outputs, pair.rank) for pair in pairs.values()}
    match_listings(path, listings, downs | ups)
    for name in _surely_targeted(config, sites):
        if name not in pairs:
            raise StartupError(f"{path} has nothing for {name}, which it targets: is it for another model?")
    return sorted(pairs.values(), key=lambda pair: pair.site.number)


def _override(module: str, patterns: Mapping[str, T], general: T) -> T:
    """The first pattern that matches the end of the module's name overrides the general setting."""
    try:
        return next((v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), general)
    except re.error as error:
        raise ConfigError(f"rank_pattern or alpha_pattern has a bad regular expression: {error}") from error


def _surely_targeted(config: _PeftConfig, sites: Mapping[str, Site]) -> list[str]:
    """Catches an adapter for a model of the same width and fewer layers, whose every tensor fits."""
    targets = config.target_modules
    if not isinstance(targets, list) or (config.layers_to_transform, config.exclude_modules) != (None, None):
        return []
    endings = tuple(f".{bare_name(str(target))}" for target in targets)
    return [name for name, site in sites.items() if f".{name}".endswith(endings) and not site.optional]
