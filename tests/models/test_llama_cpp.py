"""The tests write their own GGUF files, so llama.cpp has to agree on what those files mean."""

import struct

import numpy as np
import pytest
import torch

from tests.support.direct_model import TOLERANCE, DirectModel, gap
from tests.support.families import write_family
from tests.support.gguf_weights import EXPRESSIBLE, GGUF_FAMILIES, write_gguf
from tests.support.tiny_models import CORPUS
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


def run_llama_cpp(model, scratch):
    """Some tokens, and the log-probabilities after each one of their second half but the last."""
    (text := scratch / "text").write_text(" ".join(CORPUS * 12))
    flags = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    saved = scratch / "logits"
    output_of(tool("llama-perplexity"), "-m", model, "-f", text, "--save-all-logits", saved, *flags)
    header, data = struct.Struct(f"<8x3i{CONTEXT}i"), saved.read_bytes()
    _, vocabulary, _, *tokens = header.unpack_from(data)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary)])
    rows = np.frombuffer(data, row, offset=header.size)
    return tokens, torch.from_numpy(rows["least"][:, None] + rows["step"][:, None] * rows["steps"])


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_gives_llama_cpps_log_probabilities(family, tmp_path):
    folder = write_family(tmp_path / "twin", family, **(EXPRESSIBLE | NOT_IN_LLAMA_CPP).get(family, {}))
    path = write_gguf(folder, tmp_path / "model.gguf")
    tokens, expected = run_llama_cpp(path, tmp_path)
    assert gap(DirectModel(path).logprobs(tokens)[CONTEXT // 2 : -1], expected) < TOLERANCE
