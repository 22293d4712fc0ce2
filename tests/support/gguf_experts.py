"""What llama.cpp's converter does with experts."""

import re

import gguf

NAMES = {
    r"(mlp\.(gate|router)|block_sparse_moe\.router)\.(weight|bias)": r"ffn_gate_inp.\3",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.shared_experts?\.(\w+)_proj": r"ffn_\1_shexp",
    r"self_attn\.sinks": "attn_sinks.weight",
}
SETTINGS = {
    "num_local_experts": "add_expert_count",
    "num_experts_per_tok": "add_expert_used_count",
    "moe_intermediate_size": "add_expert_feed_forward_length",
    "n_shared_experts": "add_expert_shared_count",
    "n_group": "add_expert_group_count",
    "topk_group": "add_expert_group_used_count",
    "first_k_dense_replace": "add_leading_dense_block_count",
    "routed_scaling_factor": "add_expert_weights_scale",
}


def add_expert_settings(out, config):
    for key, add in SETTINGS.items():
        if getattr(config, key, None) is not None:
            getattr(out, add)(getattr(config, key))
    if hasattr(config, "n_group"):
        out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        out.add_expert_weights_norm(config.norm_topk_prob)
    if config.model_type == "gpt_oss":
        out.add_expert_feed_forward_length(config.intermediate_size)


def converted_tensors(model):
    """The model's weights, with those of its routers and experts split and renamed."""
    corrections = [(name, each) for name, each in model.named_buffers() if "correction" in name]
    alternating = model.config.model_type == "gpt_oss"
    for name, tensor in [*model.named_parameters(), *corrections]:
        if match := re.fullmatch(r"(.*\.\d+)\.(?:\w+\.)?experts\.(gate_up|down)_proj(_bias)?", name):
            layer, projection, bias = match.groups()
            tensor = tensor.mT if alternating and not bias else tensor
            halves = (tensor[:, 0::2], tensor[:, 1::2]) if alternating else tensor.chunk(2, 1)
            parts = {"down": tensor} if projection == "down" else {"gate": halves[0], "up": halves[1]}
            for part, values in parts.items():
                yield f"{layer}.ffn_{part}_exps.{'bias' if bias else 'weight'}", values
        else:
            for theirs, ours in NAMES.items():
                name = re.sub(theirs, ours, name)
            yield name, tensor
