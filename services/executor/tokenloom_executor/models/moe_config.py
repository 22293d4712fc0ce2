"""The settings of families with experts."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from tokenloom_executor.layers import Mlp, Scope
from tokenloom_executor.layers.moe import Moe, Shared
from tokenloom_executor.models.config import DecoderConfig, ExtraLayers
from tokenloom_executor.weights.config import Config, ConfigError, Count, Index, Positive
from tokenloom_kernels.experts import MAX_CHOICES, MAX_EXPERTS, RoutingRule

_SPELLINGS = AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
ExpertCount = Annotated[int, Field(ge=1, le=MAX_EXPERTS, validation_alias=_SPELLINGS)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]


class MoeConfig(Config):
    num_experts: ExpertCount = 8
    num_experts_per_tok: Choices = 2
    scoring_func: Literal["softmax"] = "softmax"

    def routing(self, normalize: bool = True) -> RoutingRule:
        if self.num_experts_per_tok > self.num_experts:
            raise ConfigError(
                f"num_experts_per_tok must be at most the number of experts, {self.num_experts}"
            )
        return RoutingRule(self.num_experts, self.num_experts_per_tok, normalize=normalize)


class SigmoidMoeConfig(DecoderConfig):
    """DeepSeek-V3's design: dense layers first, then a sigmoid router with groups, and shared experts."""

    n_routed_experts: ExpertCount = 128
    num_experts_per_tok: Choices = 8
    moe_intermediate_size: Count = 1408
    n_shared_experts: Index | None = 1
    n_group: Choices = 1
    topk_group: Choices = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: Index = 1
    num_nextn_predict_layers: ExtraLayers = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def routing(self) -> RoutingRule:
        experts, groups, top_groups = self.n_routed_experts, self.n_group, self.topk_group
        if experts % groups or (groups > 1 and experts == groups):
            raise ConfigError(
                f"n_group is {groups}, which doesn't divide {experts} experts into two or more each"
            )
        if top_groups > groups:
            raise ConfigError(f"topk_group must be at most n_group, {groups}")
        if self.num_experts_per_tok > (eligible := experts // groups * top_groups):
            raise ConfigError(f"num_experts_per_tok must be at most the {eligible} experts that are eligible")
        return RoutingRule(experts, self.num_experts_per_tok, True, self.norm_topk_prob, groups, top_groups)

    def feed_forward(self, scope: Scope, layer: int) -> Mlp | Moe:
        hidden, inner, activation = self.hidden_size, self.moe_intermediate_size, self.hidden_act
        if layer < self.first_k_dense_replace:
            return Mlp(scope, hidden, self.intermediate_size, activation)
        shared = Shared("shared_experts", inner * self.n_shared_experts) if self.n_shared_experts else None
        rule, scale = self.routing(), self.routed_scaling_factor
        return Moe(scope, hidden, inner, activation, rule, correction_bias=True, scale=scale, shared=shared)
