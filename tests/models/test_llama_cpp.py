"""The tests write their own GGUF files, so llama.cpp has to agree on what those files mean."""

import random
import struct

import numpy as np
import pytest
import torch

from tests.support.cpu_kernels import cpu
from tests.support.direct_model import TOLERANCE, DirectModel, gap
from tests.support.families import write_family
from tests.support.gguf_weights import EXPRESSIBLE, GGUF_FAMILIES, write_gguf
from tests.support.tiny_models import CORPUS, write_model
from tests.support.tools import output_of, tool

CONTEXT = 256
NOT_IN_LLAMA_CPP = {
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "qwen3": {"attention_bias": False},
    "mixtral": {"sliding_window": None},
    # It rounds the ends of YaRN's ramp.
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
}


def run_llama_cpp(model, scratch, words=CORPUS * 12, chunks=1):
    """Each chunk's tokens, and the log-probabilities after each of their second half but the last."""
    (text := scratch / "text").write_text(" ".join(words))
    flags = [
        "-c",
        CONTEXT,
        "-b",
        CONTEXT,
        "--chunks",
        chunks,
        "-t",
        1,
        "-fa",
        "off",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
    ]
    saved = scratch / "logits"
    output_of(tool("llama-perplexity"), "-m", model, "-f", text, "--save-all-logits", saved, *flags)
    header, data = struct.Struct(f"<8x3i{chunks * CONTEXT}i"), saved.read_bytes()
    _, vocabulary, _, *tokens = header.unpack_from(data)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary)])
    rows = np.frombuffer(data, row, offset=header.size)
    logprobs = torch.from_numpy(rows["least"][:, None] + rows["step"][:, None] * rows["steps"])
    return list(zip(torch.tensor(tokens).view(chunks, -1).tolist(), logprobs.chunk(chunks), strict=True))


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_gives_llama_cpps_log_probabilities(family, tmp_path):
    folder = write_family(tmp_path / "twin", family, **(EXPRESSIBLE | NOT_IN_LLAMA_CPP).get(family, {}))
    path = write_gguf(folder, tmp_path / "model.gguf")
    ((tokens, expected),) = run_llama_cpp(path, tmp_path)
    assert gap(DirectModel(path).logprobs(tokens)[CONTEXT // 2 : -1], expected) < TOLERANCE


def test_perplexity_on_a_k_quant_file_is_within_a_hundredth_of_llama_cpps(tmp_path):
    folder, path = write_model(tmp_path / "twin", hidden_size=256, intermediate_size=256), tmp_path / "k.gguf"
    output_of(tool("llama-quantize"), write_gguf(folder, tmp_path / "f32.gguf"), path, "Q4_K_M")
    # Both round activations, each in its own way. That takes thousands of tokens to cancel.
    words = random.Random(0).choices(" ".join(CORPUS).split(), k=24 * CONTEXT)
    direct, differences = DirectModel(path, cpu(1)), []
    for tokens, theirs in run_llama_cpp(path, tmp_path, words, chunks=24):
        ours, following = direct.logprobs(tokens)[CONTEXT // 2 : -1], tokens[CONTEXT // 2 + 1 :]
        differences.append((ours - theirs)[range(len(following)), following])
    assert abs(torch.cat(differences).mean()) < 0.01
