"""Which executors a frontend can work with."""

import pytest

from tokenloom_common.config_digests import difference, digest_of_config, digest_of_gguf

SHAPE = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 16}
RELEASE = SHAPE | {"eos_token_id": [128001, 128009], "rope_theta": 5e5, "transformers_version": "4.45.0"}
GGUF = {
    "general.architecture": "llama",
    "general.name": "Release",
    "llama.block_count": 16,
    "tokenizer.ggml.tokens": ["a", "b"],
    "tokenizer.ggml.eos_token_id": 1,
}


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (RELEASE | {"transformers_version": "5.0.0", "use_cache": False, "pad_token_id": 128004}, None),
        (SHAPE | {"eos_token_id": 128009, "rope_parameters": {"rope_theta": 5e5}, "dtype": "float16"}, None),
        ({"model_type": "llava", "text_config": SHAPE}, None),
        (RELEASE | {"eos_token_id": 2}, "eos_token_id is [2], and the frontend's is [128001, 128009]"),
        (RELEASE | {"vocab_size": 128260}, "vocab_size is 128260, and the frontend's is 128256"),
        (RELEASE | {"model_type": "qwen2"}, "model_type is qwen2, and the frontend's is llama"),
    ],
)
def test_a_fine_tune_fits_and_another_model_is_refused_by_the_key(config, problem):
    assert difference(digest_of_config(RELEASE), digest_of_config(config)) == problem


def test_gguf_files_fit_if_their_tokens_do():
    def against(changes):
        return difference(digest_of_gguf(GGUF), digest_of_gguf(GGUF | changes))

    assert against({"general.name": "Tuned", "general.file_type": 15}) is None
    assert against({"tokenizer.ggml.tokens": ["b", "a"]}).startswith("vocabulary")
