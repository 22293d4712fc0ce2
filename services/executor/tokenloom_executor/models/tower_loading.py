"""Gives a model its vision tower, if its checkpoint has one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tokenloom_common.image_files import processor_settings
from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.layers.base import Layer
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.vision.tower import PixelScaling
from tokenloom_executor.weights.config import reading
from tokenloom_executor.weights.sharding import Shard


def add_tower(model: Model, files: ModelFiles, spare_tensors: Sequence[str], megabytes: int) -> list[Layer]:
    """Returns its layers, still to be loaded. `spare_tensors` are those that the language model leaves.

    Fine-tunes for text often drop the tower's tensors or the processor's files, and keep the config.
    """
    kind = model.tower_class
    if kind is None or not any(re.search(kind.own_tensors, name) for name in spare_tensors):
        return []
    if (processor := processor_settings(files)) is None:
        return []
    with reading(f"the image processor of {files.name!r}"):
        pixels = PixelScaling.parse(processor)
    text_layers, text_weights = (
        len(model.scope.layers),
        sum(s.inputs * s.outputs for s in model.sites.values()),
    )
    # Every rank runs all of it: it is small, and its heads needn't be divisible by the ranks.
    scope, config = replace(model.scope, shard=Shard()), files.read_json("config.json") or {}
    with reading(files.require("config.json")):
        model.tower = kind(scope, config, pixels, model.embedding.hidden_size)
    model.tower_shape = model.tower.shape(text_weights, megabytes << 20)
    model.unused_tensors = kind.unused_tensors
    for layer in (layers := scope.layers[text_layers:]):
        if isinstance(layer, Linear):
            layer.sites = {name: site._replace(optional=True) for name, site in layer.sites.items()}
    return layers
