"""Reads sentence-transformers' modules, which say how a model's hidden states become one vector."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.pooling import (
    ACTIVATIONS,
    Dense,
    Pooler,
    PoolingMode,
    Transform,
    VectorNorm,
    unit_length,
)
from tokenloom_executor.weights.checkpoint import match_listings
from tokenloom_executor.weights.config import Config, ConfigError, Count, choose, reading
from tokenloom_executor.weights.safetensors_files import list_tensors, open_safetensors, read_tensor

_MODULES_FILE, _USUAL_POOLING_FOLDER = "modules.json", "1_Pooling"
_KINDS = dict.fromkeys(["Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"])
_FOLDER = re.compile(r"(\w[\w .+-]*)?")
# GGUF's name is the shorter one.
_MODES = {mode.value: mode for mode in PoolingMode} | {"last": PoolingMode.LAST}
_FLAGS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"


class Module(NamedTuple):
    kind: str
    folder: str


class _DenseConfig(Config):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


def read_pooler(files: ModelFiles, modules: Sequence[Module], hidden_size: int, causal: bool) -> Pooler:
    name = f"{modules[0].folder}/config.json"
    with reading(files.require(name)):
        saved = files.read_json(name) or {}
        modes = _modes(saved, causal)
    size, transforms = hidden_size * len(modes), []
    for kind, folder in modules[1:]:
        if kind == "Dense":
            transform, size = _dense(files, folder, size)
            transforms.append(transform)
        elif kind == "LayerNorm":
            # With torch's default epsilon, which the module has no setting for.
            weights = _weights(files, folder, {"norm.weight": (size,), "norm.bias": (size,)})
            transforms.append(VectorNorm(1e-5, *weights))
        elif kind == "Normalize":
            transforms.append(unit_length)
    # Whether the result has unit length is for the request to say.
    while transforms[-1:] == [unit_length]:
        transforms.pop()
    return Pooler(modes, tuple(transforms), size, skips_prefix=saved.get("include_prompt") is False)


def named_pooler(mode: str | None, causal: bool) -> Pooler:
    """With no name, a decoder's last token or an encoder's mean."""
    return Pooler(_modes({"pooling_mode": mode}, causal))


def read_modules(files: ModelFiles, causal: bool) -> list[Module]:
    """The pooling and those after it, if any. An unknown one is refused, as it would change the vectors."""
    listed = files.read_json_as(list, _MODULES_FILE)
    if listed is None:
        found = files.find(f"{_USUAL_POOLING_FOLDER}/config.json")
        return [Module("Pooling", _USUAL_POOLING_FOLDER)] if found else []
    entries = [each if isinstance(each, dict) else {"type": each} for each in listed]
    modules = [(str(each.get("type")).rpartition(".")[2], str(each.get("path", ""))) for each in entries]
    kinds = [kind for kind, _ in modules]
    # Without a pooling module, a decoder is served as a plain one.
    if kinds == ["Transformer"] or (causal and "Pooling" not in kinds):
        return []
    with reading(files.require(_MODULES_FILE)):
        for kind, folder in modules:
            choose(_KINDS, "the module", kind)
            if not _FOLDER.fullmatch(folder):
                raise ConfigError(f"the path of {kind} must name a folder beside it, not {folder!r}")
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[:2]} & {*kinds[2:]}:
            raise ConfigError(f"must start with its one Transformer and its one Pooling, not with {kinds}")
    return [Module(kind, folder or f"{n}_{kind}") for n, (kind, folder) in enumerate(modules)][1:]


def _modes(saved: Mapping[str, Any], causal: bool) -> tuple[PoolingMode, ...]:
    """sentence-transformers saves one name, a list of names, or a flag for each mode."""
    flagged = [
        mode.value
        for flag, mode in zip(_FLAGS, PoolingMode, strict=True)
        if saved.get(f"pooling_mode_{flag}")
    ]
    names = saved.get("pooling_mode") or flagged or ("last" if causal else "mean")
    modes = tuple(
        choose(_MODES, "pooling_mode", name) for name in (names if isinstance(names, list) else [names])
    )
    if causal and PoolingMode.FIRST in modes:
        raise ConfigError("pooling by the first token is for encoders: in a decoder it sees no other token")
    return modes


def _dense(files: ModelFiles, folder: str, inputs: int) -> tuple[Transform, int]:
    """The module, and the size of its result."""
    with reading(files.require(name := f"{folder}/config.json")):
        config = _DenseConfig.parse(files.read_json(name) or {})
        activation = choose(
            ACTIVATIONS, "the activation", config.activation_function.rpartition(".")[2].lower()
        )
        if config.in_features != inputs:
            raise ConfigError(f"in_features is {config.in_features}, but the module before gives {inputs}")
    outputs = config.out_features
    shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if config.bias else {})
    projects = config.use_residual and outputs != inputs
    weights = _weights(files, folder, shapes | ({"residual.weight": (outputs, inputs)} if projects else {}))
    shortcut = Dense(weights.pop()) if projects else ACTIVATIONS["identity"]
    linear = Dense(*weights)
    if config.use_residual:
        return lambda x: activation(linear(x)) + shortcut(x), outputs
    return lambda x: activation(linear(x)), outputs


def _weights(
    files: ModelFiles, folder: str, shapes: Mapping[str, tuple[int, ...]]
) -> list[npt.NDArray[np.float32]]:
    if (path := files.find(name := f"{folder}/model.safetensors")) is None:
        raise files.lacks(name, "; pickled weights are never loaded")
    with open_safetensors(path) as file:
        listings = {listing.name: listing for listing in list_tensors(path, file, None)}
        match_listings(path, listings, shapes)
        return [read_tensor(listings[name], file).float().numpy() for name in shapes]
