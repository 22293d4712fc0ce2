"""A GGUF file's metadata, as the config.json of the checkpoint that it was converted from."""

from collections.abc import Mapping
from typing import Any, Literal

import gguf
from pydantic import Field

from tokenloom_common.gguf_file import GgufFile
from tokenloom_executor.weights.config import Config, ConfigError, Count, Index, LayerCount, Positive, choose
from tokenloom_executor.weights.gguf_tensors import GgufDialect
from tokenloom_executor.weights.gguf_types import FLOAT_TYPES, list_tensor, read_vector

# llama.cpp takes a list for each of these, and its converter writes some even if all layers are alike.
_BY_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
)


class _General(Config):
    kind: Literal["model"] = Field("model", alias="general.type")


class _Hyperparameters(Config):
    """llama.cpp's keys, under the names that config.json has for them."""

    unsupported = (
        "attn_logit_softcapping", "final_logit_softcapping", "logit_scale", "embedding_scale",
        "residual_scale", "attention.scale", "attention.max_alibi_bias", "attention.clamp_kqv",
        "rope.scaling.yarn_log_multiplier",
    )  # fmt: skip
    hidden_size: Count = Field(alias="embedding_length")
    intermediate_size: Count | None = Field(None, alias="feed_forward_length")
    num_hidden_layers: LayerCount = Field(alias="block_count")
    max_position_embeddings: Count = Field(alias="context_length")
    num_attention_heads: Count = Field(alias="attention.head_count")
    num_key_value_heads: Count | None = Field(None, alias="attention.head_count_kv")
    head_dim: Count | None = Field(None, alias="attention.key_length")
    is_causal: bool = Field(True, alias="attention.causal")
    sliding_window: Index = Field(0, alias="attention.sliding_window")
    sliding_window_pattern: Count | None = Field(None, alias="attention.sliding_window_pattern")
    rope_theta: Positive = Field(10_000.0, alias="rope.freq_base")
    rope_local_base_freq: Positive | None = Field(None, alias="rope.freq_base_swa")
    rotary_width: Count | None = Field(None, alias="rope.dimension_count")
    pooling_type: int = Field(0, ge=0, le=gguf.PoolingType.LAST)
    # The block count includes these.
    num_nextn_predict_layers: int = Field(0, ge=0, le=64, alias="nextn_predict_layers")
    num_local_experts: Index | None = Field(None, alias="expert_count")
    num_experts_per_tok: Index | None = Field(None, alias="expert_used_count")
    moe_intermediate_size: Index | None = Field(None, alias="expert_feed_forward_length")
    shared_expert_intermediate_size: Index | None = Field(None, alias="expert_shared_feed_forward_length")
    n_shared_experts: Index = Field(0, alias="expert_shared_count")
    n_group: Index = Field(1, alias="expert_group_count")
    topk_group: Index = Field(1, alias="expert_group_used_count")
    first_k_dense_replace: Index = Field(0, alias="leading_dense_block_count")
    norm_topk_prob: bool = Field(False, alias="expert_weights_norm")
    routed_scaling_factor: float = Field(1.0, alias="expert_weights_scale")
    gating: Literal[0, 1, 2] = Field(0, alias="expert_gating_func")


class _Scaling(Config):
    rope_type: Literal["none", "linear", "yarn", "longrope"] | None = Field(None, alias="type")
    factor: float | None = None
    original_max_position_embeddings: int | None = Field(None, alias="original_context_length")
    # No yarn_attn_factor: llama.cpp reads it only for Grok, and otherwise derives the factor.
    truncate: bool | None = Field(None, alias="yarn_truncate")
    beta_fast: Positive | None = Field(None, alias="yarn_beta_fast")
    beta_slow: Positive | None = Field(None, alias="yarn_beta_slow")


def gguf_config(file: GgufFile, dialects: Mapping[str, GgufDialect]) -> tuple[dict[str, Any], GgufDialect]:
    """`dialects` are by architecture. Raises ConfigError."""
    _General.parse(file.metadata)
    dialect = choose(dialects, "general.architecture", file.metadata.get("general.architecture"))
    prefix = f"{dialect.architecture}."
    metadata = {key.removeprefix(prefix): value for key, value in file.metadata.items()}
    common = {key: _for_all_layers(value) for key, value in metadata.items() if key in _BY_LAYER}
    common = {key: value for key, value in (metadata | common).items() if key not in dialect.keys}
    own = _Hyperparameters.parse(common, prefix)
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise ConfigError("token_embd.weight is missing")
    if dialect.epsilon_key not in metadata:
        raise ConfigError(f"{prefix}{dialect.epsilon_key} is missing")
    head_size = own.head_dim or max(1, own.hidden_size // own.num_attention_heads)
    if own.rotary_width not in (None, head_size) and not dialect.partial_rotary:
        raise ConfigError(f"{prefix}rope.dimension_count isn't supported unless it is a head's {head_size}")

    values = own.model_dump() | {
        "model_type": dialect.architecture,
        "dtype": str(FLOAT_TYPES.get(embedding.ggml_type, "bfloat16")).removeprefix("torch."),
        "vocab_size": embedding.shape[0],
        "head_dim": head_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "sliding_window": own.sliding_window or None,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "rms_norm_eps": metadata[dialect.epsilon_key],
        "pooling_mode": gguf.PoolingType(own.pooling_type).name.lower() if own.pooling_type else None,
        "partial_rotary_factor": (own.rotary_width or head_size) / head_size,
        "rope_scaling": _rope_scaling(file, metadata, prefix),
        "num_hidden_layers": own.num_hidden_layers - own.num_nextn_predict_layers,
        "num_experts": own.num_local_experts,
        "scoring_func": (None, "softmax", "sigmoid")[own.gating],
        # llama.cpp reads 0 as unset.
        **{key: getattr(own, key) or 1 for key in ("n_group", "topk_group", "routed_scaling_factor")},
    }
    values |= {ours: metadata[theirs] for theirs, ours in dialect.keys.items() if theirs in metadata}
    return values | dialect.adjust(values | {"metadata": metadata, "tensors": file.tensors}), dialect


def _for_all_layers(value: object) -> object:
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _rope_scaling(file: GgufFile, metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    def factors(name: str) -> object:
        return read_vector(list_tensor(file, name)).tolist() if name in file.tensors else None

    section = {k.split(".", 2)[2]: v for k, v in metadata.items() if k.startswith("rope.scaling.")}
    scaling = _Scaling.parse(section, f"{prefix}rope.scaling.").model_dump()
    # Early files give a linear factor under another name, and no type.
    scaling["factor"] = scaling["factor"] or metadata.get("rope.scale_linear")
    kind = scaling["rope_type"] or ("linear" if scaling["factor"] else "none")
    scaling |= {
        "rope_type": "default" if kind == "none" else kind,
        "frequency_divisors": factors("rope_freqs.weight"),
        "long_factor": factors("rope_factors_long.weight"),
        "short_factor": factors("rope_factors_short.weight"),
    }
    if scaling["long_factor"] or scaling["short_factor"]:
        return scaling | {"rope_type": "longrope", "attention_factor": section.get("attn_factor")}
    if section.get("attn_factor", 1) not in (0, 1):
        raise ConfigError(f"{prefix}rope.scaling.attn_factor isn't supported without LongRoPE")
    return scaling
