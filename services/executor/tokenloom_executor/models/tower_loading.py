"""Gives a model its vision tower, if its checkpoint has one that can be used."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import structlog

from tokenloom_common.failures import StartupError
from tokenloom_common.image_files import processor_settings
from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.layers.base import Layer
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.vision.tower import PixelScaling, VisionTower
from tokenloom_executor.weights.config import reading
from tokenloom_executor.weights.sharding import Shard


def add_tower(
    model: Model,
    files: ModelFiles,
    spare_tensors: Sequence[str],
    megabytes: int,
    check: Callable[[VisionTower], object],
) -> list[Layer]:
    """Returns its layers, still to be loaded. `spare_tensors` are those that the language model leaves.

    `check` raises StartupError unless the checkpoint fits the model with this tower. Fine-tunes for text
    often keep only some of a tower's tensors, settings and files, and they are still served for text.
    """
    kind, layers = model.tower_class, model.scope.layers
    if kind is None or not any(re.search(kind.own_tensors, name) for name in spare_tensors):
        return []
    text_layers, text_weights = len(layers), sum(site.inputs * site.outputs for site in model.sites.values())
    try:
        check(tower := _build(kind, model, files))
    except StartupError as error:
        structlog.get_logger().warning("serving only text, without the vision tower", cause=str(error))
        del layers[text_layers:]
        return []
    model.tower, model.tower_shape = tower, tower.shape(text_weights, megabytes << 20)
    model.unused_tensors = kind.unused_tensors
    for layer in layers[text_layers:]:
        if isinstance(layer, Linear):
            layer.sites = {name: site._replace(optional=True) for name, site in layer.sites.items()}
    return layers[text_layers:]


def _build(kind: type[VisionTower], model: Model, files: ModelFiles) -> VisionTower:
    if (processor := processor_settings(files)) is None:
        raise files.lacks("preprocessor_config.json")
    with reading(f"the image processor of {files.name!r}"):
        pixels = PixelScaling.parse(processor)
    # Every rank runs all of it: it is small, and its heads needn't be divisible by the ranks.
    scope, config = replace(model.scope, shard=Shard()), files.read_json("config.json") or {}
    with reading(files.require("config.json")):
        return kind(scope, config, pixels, model.embedding.hidden_size)
