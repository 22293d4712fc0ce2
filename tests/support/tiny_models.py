"""Tiny random checkpoints, written by transformers, for tests that real weights add nothing to."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_ID = 2
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "the quick brown fox jumps over the lazy dog, and the dog sleeps on in the warm sun",
    "a weaver passes the shuttle through the loom while another thread waits for its turn",
]
SHAPES = {
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
}
for _family in ("mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "granite", "smollm3", "gemma4_text"):
    SHAPES[_family] = {**SHAPES["llama"], "pad_token_id": None}
for _family in ("mixtral", "qwen3_moe", "granitemoe", "glm4_moe", "gpt_oss"):
    SHAPES[_family] = {**SHAPES["mistral"], "intermediate_size": 64, "head_dim": 16}
SHAPES["lfm2"] = {**SHAPES["mistral"], "block_multiple_of": 32}
SHAPES["qwen3_5_text"] = SHAPES["qwen3_5_moe_text"] = SHAPES["mixtral"]
SHAPES["deepseek_v3"] = {**SHAPES["mistral"], "intermediate_size": 64, "num_key_value_heads": 4}


def write_tokenizer(folder):
    """A byte-level BPE of VOCAB_SIZE tokens, with no BOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": SPECIAL_TOKENS[EOS_ID], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, family="llama", dtype=torch.float32, seed=0, **config):
    """Writes a checkpoint and a tokenizer, and returns the folder."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": 1,
        "eos_token_id": EOS_ID,
        **SHAPES[family],
        **config,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        # Far from the usual initial values, so that a dropped bias or norm shows in the logits.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.12 if parameter.ndim >= 2 else 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer += torch.randn_like(buffer) * 0.2
        for name, parameter in model.named_parameters():
            # As initialized, a linear attention head would forget a token by the next.
            if name.endswith("A_log"):
                parameter -= 5
    soften_scores(model)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def soften_scores(model):
    """Gemma 4 leaves the scaling of scores to its key norms. With none, float16 keys are too coarse."""
    for name, parameter in model.named_parameters():
        if model.config.model_type == "gemma4_text" and name.endswith("k_norm.weight"):
            parameter.data /= len(parameter) ** 0.5


def load_reference(model, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()


@torch.no_grad()
def reference_logprobs(reference, prompt, output):
    """[len(output), vocabulary]: the distribution that each output token was drawn from."""
    logits = reference(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)
