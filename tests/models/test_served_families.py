"""Every family, and a GGUF file alone, through the real two-process stack."""

import pytest
from gguf import GGMLQuantizationType as GgmlType
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import tokenloom
from tests.support.direct_model import TOLERANCE
from tests.support.families import FEATURES, edited
from tests.support.gguf_weights import as_type, write_gguf
from tests.support.processes import stack
from tests.support.served_logprobs import generate, served_gap
from tests.support.tiny_models import load_reference, write_model

# Several chunks to a prompt, none of them whole pages.
FLAGS = ["--kv-pages", 32, "--max-batch-tokens", 24]


@pytest.mark.parametrize("family", FEATURES)
def test_a_served_family_matches_transformers(family, family_folder):
    with stack(family_folder(family), *FLAGS) as service:
        response = generate(service)
    assert served_gap(response, load_reference(family_folder(family))) < TOLERANCE


def test_a_config_that_claims_a_million_positions_costs_no_memory(tmp_path):
    """A full rotary table would take 500 MB, and the pool is large enough to hold such a context."""
    short = write_model(tmp_path / "short", head_dim=128, num_key_value_heads=1, num_hidden_layers=1)
    peaks = []
    for folder in short, edited(short, tmp_path / "long", max_position_embeddings=1_024_000):
        with stack(folder, "--kv-pages", 64_000) as service, tokenloom.Client(service.address) as client:
            generate(service)
            peaks.append(service.peak_memory()["executor"])
            (model,) = client.list_models()
    assert model.context_length == 1_024_000
    assert peaks[1] - peaks[0] < 50e6


def test_a_quantized_gguf_is_enough_on_its_own(tmp_path):
    twin = write_model(tmp_path / "twin", intermediate_size=96)
    path = write_gguf(twin, tmp_path / "model.gguf", as_type(GgmlType.Q8_0))
    with stack(path, *FLAGS) as service, tokenloom.Client(service.address) as client:
        response = generate(service)
        chat = client.tokenize([{"role": "user", "content": "the lazy dog"}])
    rendered = "<|im_start|>user\nthe lazy dog<|im_end|>\n<|im_start|>assistant\n"
    assert chat == Tokenizer.from_file(str(twin / "tokenizer.json")).encode(rendered).ids
    assert (
        served_gap(response, AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)) < TOLERANCE
    )
