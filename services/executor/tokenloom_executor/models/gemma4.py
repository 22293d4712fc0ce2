"""Gemma 4 for text. Its global layers have larger heads, and its last layers may share earlier ones' keys.

The small models add an input to each layer, and the largest has experts beside each MLP.
"""

from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.attention import SharedKvAttention
from tokenloom_executor.layers.base import Layer
from tokenloom_executor.layers.mlp import activation_named
from tokenloom_executor.layers.moe import Moe
from tokenloom_executor.layers.norm import UnitNorm
from tokenloom_executor.layers.per_layer_inputs import PerLayerGate, PerLayerInputs
from tokenloom_executor.models.gemma4_config import GEMMA4_GGUF, Gemma4Config
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.config import ConfigError
from tokenloom_executor.weights.loader import WeightLoader


class _RouterNorm(RmsNorm):
    def __init__(self, scope: Scope, size: int, epsilon: float) -> None:
        super().__init__(scope, size, epsilon)
        self.specs = [TensorSpec(f"{self.name}.scale", (size,))]

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.weights = replace(self.weights, scale=self.weights.scale * len(self.weights.scale) ** -0.5)


class _Experts:
    """They read the residual stream through norms of their own, and their result joins the MLP's."""

    def __init__(self, at: Scope, config: Gemma4Config) -> None:
        hidden, rule, inner = config.hidden_size, config.routing(), config.moe_intermediate_size or 0
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        self._router_norm = _RouterNorm(at / "router", hidden, config.rms_norm_eps)
        self._before = norm(at / "pre_feedforward_layernorm_2")
        names: dict[str, Any] = {"router": "router.proj", "expert_scales": "router.per_expert_scale"}
        self._moe = Moe(at, hidden, inner, config.hidden_activation, rule, **names)
        self._after = norm(at / "post_feedforward_layernorm_2")
        self.after_mlp = norm(at / "post_feedforward_layernorm_1")

    def __call__(self, residual: Tensor, step: StepContext) -> Tensor:
        return self._after(self._moe(self._before(residual), step, self._router_norm(residual)))


class _Block(Layer):
    def __init__(
        self, at: Scope, config: Gemma4Config, index: int, attention: Attention | SharedKvAttention
    ) -> None:
        super().__init__(at)
        hidden, activation, epsilon = config.hidden_size, config.hidden_activation, config.rms_norm_eps
        norm, size = partial(RmsNorm, size=hidden, epsilon=epsilon), config.hidden_size_per_layer_input
        self.specs = [TensorSpec(f"{self.name}.layer_scalar", (1,))]
        self._before_attention, self._attention = norm(at / "input_layernorm"), attention
        self._after_attention = norm(at / "post_attention_layernorm")
        self._before_mlp = norm(at / "pre_feedforward_layernorm")
        self._mlp = Mlp(at / "mlp", hidden, config.mlp_size(index), activation)
        self._after_mlp = norm(at / "post_feedforward_layernorm")
        self._experts = _Experts(at, config) if config.enable_moe_block else None
        self._gate = PerLayerGate(at, hidden, size, activation_named(activation), epsilon) if size else None

    def load(self, loader: WeightLoader) -> None:
        self._scale = float(loader.vector(self.specs[0]))

    def __call__(self, residual: Tensor, inputs: Tensor | None, step: StepContext) -> None:
        update = self._after_attention(self._attention(self._before_attention.fused(residual), step))
        update = self._mlp(self._before_mlp.fused(residual, update), step)
        if self._experts:
            update = self._after_mlp(self._experts.after_mlp(update), self._experts(residual, step))
        else:
            update = self._after_mlp(update)
        if self._gate and inputs is not None:
            self.kernels.add(residual, update)
            update = self._gate(residual, inputs, step)
        self.kernels.add(residual, update, self._scale)


class Gemma4(Model):
    config_class = Gemma4Config
    gguf = GEMMA4_GGUF
    unused_tensors: str = r"^(vision_tower|audio_tower|embed_vision|embed_audio)\."
    multimodal = needs_bfloat16 = True

    def __init__(self, scope: Scope, config: Gemma4Config) -> None:
        super().__init__(scope, config)
        vocab, hidden, layers = config.vocab_size, config.hidden_size, config.num_hidden_layers
        cap, epsilon, self._inputs = config.final_logit_softcapping, config.rms_norm_eps, None
        self.embedding = TokenEmbedding(
            scope / "embed_tokens", vocab, hidden, config.tied, hidden**0.5, logit_cap=cap
        )
        if size := config.hidden_size_per_layer_input:
            if (entries := config.vocab_size_per_layer_input) < vocab:
                raise ConfigError(f"vocab_size_per_layer_input must be at least vocab_size, {vocab}")
            self._inputs = PerLayerInputs(scope, entries, hidden, layers, size, epsilon)
        rotary = cache(lambda slides, size: Rotary(config.local_rope() if slides else config.rope(), size))
        norm, unit_norm = partial(RmsNorm, epsilon=epsilon), partial(UnitNorm, epsilon=epsilon)
        storing = partial(Attention, bias=config.attention_bias, head_norm=norm, value_norm=unit_norm)
        sharing = partial(SharedKvAttention, bias=config.attention_bias, head_norm=norm)
        sources: dict[int, Attention] = {}
        self.blocks = []
        for n, at in scope.numbered("layers", layers):
            heads, source = config.heads(n), config.kv_source(n)
            if source == n:
                sources[n] = storing(at / "self_attn", hidden, heads, rotary(config.slides(n), heads.size))
            attention = sources.get(n) or sharing(at / "self_attn", hidden, heads, sources[source])
            self.blocks.append(_Block(at, config, n, attention))
        self.norm = norm(scope / "norm", hidden)
        # Adapters made with older releases of transformers have these in every layer.
        if shared := "|".join(str(n) for n in range(layers) if n not in sources):
            self.unused_tensors += rf"|^layers\.({shared})\.self_attn\.[kv]_proj\."

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        inputs = self._inputs(residual, step) if self._inputs else ()
        for block, own in zip_longest(self.blocks, inputs):
            block(residual, own, step)
        return self.norm(residual)
