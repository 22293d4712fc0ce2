"""Granite with a mixture of experts in place of each MLP."""

from dataclasses import replace

from tokenloom_executor.layers import Scope
from tokenloom_executor.layers.expert_layouts import ExpertLayout
from tokenloom_executor.layers.moe import Moe
from tokenloom_executor.models.granite import Granite, GraniteConfig
from tokenloom_executor.models.moe_config import MoeConfig

_PUBLISHED = ExpertLayout(("input_linear.weight",), "output_linear.weight")


class GraniteMoeConfig(GraniteConfig, MoeConfig):
    unsupported = ("shared_intermediate_size", "shared_expert_intermediate_size")


class GraniteMoe(Granite):
    config_class = GraniteMoeConfig
    gguf = replace(Granite.gguf, architecture="granitemoe")

    def feed_forward(self, at: Scope, config: GraniteMoeConfig) -> Moe:
        return Moe(
            at / "block_sparse_moe",
            config.hidden_size,
            config.intermediate_size,
            config.hidden_act,
            config.routing(),
            router="router.layer",
            layout=_PUBLISHED,
            renamed=("router.layer", "router"),
        )
