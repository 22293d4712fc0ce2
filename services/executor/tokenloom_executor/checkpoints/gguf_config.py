"""A GGUF file's metadata, as the config.json of the checkpoint that it was converted from."""

from typing import Any

import gguf
from torch import Tensor

from tokenloom.internal.gguf_file import GgufFile
from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.checkpoints.gguf_tensors import FLOAT_TYPES, read_stored

_ARCHITECTURES = ("llama", "qwen2", "qwen3", "phi3", "gemma3", "gpt2")
_UNSUPPORTED = (
    "expert_count attn_logit_softcapping final_logit_softcapping logit_scale embedding_scale residual_scale "
    "attention.scale attention.max_alibi_bias attention.clamp_kqv rope.scaling.yarn_log_multiplier"
)
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_GEMMA_27B_LAYERS = 62


def gguf_config(file: GgufFile) -> Config:
    general = Config(str(file.path), file.metadata)
    if general.integer("split.count", 1, least=0) > 1:
        raise general.error(
            "split.count", "says that this is one part: join them with llama-gguf-split --merge"
        )
    general.choice("general.type", ["model"], "model")
    architecture = general.choice("general.architecture", _ARCHITECTURES)
    prefix = f"{architecture}."
    own = Config(general.source, {key.removeprefix(prefix): v for key, v in file.metadata.items()}, prefix)
    own.refuse(*_UNSUPPORTED.split())
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None:
        raise general.error("token_embd.weight", "is missing")

    hidden, heads = own.integer("embedding_length"), own.integer("attention.head_count")
    layers, head_size = (
        own.integer("block_count", most=1024),
        own.integer("attention.key_length", hidden // heads),
    )
    window = own.integer("attention.sliding_window", 0, least=0) or None
    pooling = own.integer("pooling_type", 0, least=0, most=gguf.PoolingType.LAST)
    values: dict[str, Any] = {
        "model_type": "mistral" if architecture == "llama" and window else architecture,
        "dtype": str(FLOAT_TYPES.get(embedding.ggml_type, "bfloat16")).removeprefix("torch."),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": own.integer("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": own.integer("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": own.integer("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "sliding_window": window,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        "use_bidirectional_attention": not own.flag("attention.causal", True),
        "pooling_mode": gguf.PoolingType(pooling).name.lower() if pooling else None,
    }
    if architecture == "gpt2":
        values["layer_norm_epsilon"] = own.number("attention.layer_norm_epsilon")
        values["n_inner"] = values["intermediate_size"]
        return Config(general.source, values)
    values["rms_norm_eps"] = own.number("attention.layer_norm_rms_epsilon")
    values["partial_rotary_factor"] = own.integer("rope.dimension_count", head_size) / head_size
    if values["partial_rotary_factor"] != 1 and architecture != "phi3":
        raise own.error("rope.dimension_count", f"isn't supported unless it is a whole head, {head_size}")
    values["rope_theta"] = own.number("rope.freq_base", 10_000)
    values["rope_scaling"] = _rope_scaling(file, own)
    if architecture == "gemma3":
        values["model_type"] = "gemma3_text"
        values["rope_local_base_freq"] = own.number("rope.freq_base_swa", 10_000)
        values["sliding_window_pattern"] = own.integer("attention.sliding_window_pattern", 6)
        # The file doesn't hold it. llama.cpp, too, tells the one size that differs by its depth.
        values["query_pre_attn_scalar"] = hidden // heads if layers == _GEMMA_27B_LAYERS else head_size
    return Config(general.source, values)


def _rope_scaling(file: GgufFile, own: Config) -> dict[str, Any]:
    def factors(name: str) -> object:
        stored = read_stored(file, name) if name in file.tensors else None
        return stored.tolist() if isinstance(stored, Tensor) else None

    # Early files give a linear factor under another name, and no type.
    factor = own.values.get("rope.scaling.factor") or own.values.get("rope.scale_linear")
    kind = own.choice(
        "rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear" if factor else "none"
    )
    scaling = {
        "rope_type": "default" if kind == "none" else kind,
        "factor": factor,
        "original_max_position_embeddings": own.values.get("rope.scaling.original_context_length"),
        "attention_factor": own.values.get("rope.scaling.attn_factor"),
        "frequency_divisors": factors("rope_freqs.weight"),
        "long_factor": factors("rope_factors_long.weight"),
        "short_factor": factors("rope_factors_short.weight"),
    }
    if scaling["long_factor"] or scaling["short_factor"]:
        scaling["rope_type"] = "longrope"
    elif scaling["attention_factor"] == 1:
        del scaling["attention_factor"]
    else:
        own.refuse("rope.scaling.attn_factor")
    for stored, key in _YARN_KEYS.items():
        if own.has(f"rope.scaling.{stored}"):
            scaling[key] = own.number(f"rope.scaling.{stored}")
    return scaling
