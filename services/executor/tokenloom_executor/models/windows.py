"""Sliding windows, layer by layer."""

from collections.abc import Callable
from dataclasses import replace

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint, LayerPlan

SLIDING, FULL = "sliding_attention", "full_attention"


def with_windows(blueprint: Blueprint, config: Config, slides: Callable[[int], bool]) -> Blueprint:
    """Gives `sliding_window`, if it is set, to the layers that `slides` picks."""
    window = config.integer("sliding_window") if config.has("sliding_window") else None

    def narrow(index: int, layer: LayerPlan) -> LayerPlan:
        return replace(layer, heads=replace(layer.heads, window=window)) if slides(index) else layer

    return blueprint.with_layers(narrow)


def listed_or(config: Config, rule: Callable[[int], bool]) -> Callable[[int], bool]:
    """Newer configs list `layer_types`; older ones leave them to the family's rule."""
    if not config.has("layer_types"):
        return rule
    kinds, layers = config.values["layer_types"], config.integer("num_hidden_layers")
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.error("layer_types", f"must be a list of {layers}, one for each layer")
    for kind in kinds:
        config.with_values(layer_types=kind).choice("layer_types", (SLIDING, FULL))
    return lambda index: bool(kinds[index] == SLIDING)
