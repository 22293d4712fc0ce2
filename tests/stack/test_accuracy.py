"""Real checkpoints through both processes, against transformers in float32."""

import contextlib

import psutil
import pytest
import torch

from tests.support.calls import SECONDS, request
from tests.support.processes import stack
from tests.support.tiny_models import load_reference, reference_logprobs
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.model_files import ModelFiles

TOLERANCE = 0.03
SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = "The capital of France is"
LONG = " ".join(
    f"On day {day} the weaver finished {day * 7 % 13} bolts of cloth and sold them at the market."
    for day in range(1, 20)
)


@pytest.mark.parametrize(
    "model",
    [
        SMALLEST,
        "openai-community/gpt2",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.large),
    ],
)
def test_log_probabilities_match_transformers(model, request):
    with contextlib.ExitStack() as scope:
        shared = model == SMALLEST
        service = request.getfixturevalue("smol_stack") if shared else scope.enter_context(stack(model))
        runs = [generate(service, text) for text in (SHORT, LONG)]
    assert len(runs[1][0]) > 300
    reference = load_reference(model)
    for prompt, choice in runs:
        expected = reference_logprobs(reference, prompt, choice.token_ids)
        assert len(choice.logprobs) == 16
        for token, row in zip(choice.logprobs, expected, strict=True):
            for listed in (token, *token.top):
                assert listed.logprob == pytest.approx(float(row[listed.token_id]), abs=TOLERANCE)
            best = torch.topk(row, 5).values.tolist()
            assert [listed.logprob for listed in token.top] == pytest.approx(best, abs=TOLERANCE)


def generate(service, text):
    prompt = service.inference.Tokenize(pb.TokenizeRequest(prompt={"text": text})).token_ids
    message = request(text, 16, logprobs=5, stopping={"ignore_eos": True})
    return list(prompt), service.inference.Generate(message, timeout=SECONDS).choices[0]


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak from /proc")
def test_peak_memory_under_sixteen_streams(smol_stack):
    prompts = [range(100 * stream, 100 * stream + 64) for stream in range(16)]
    calls = [
        smol_stack.inference.Generate.future(request(prompt, 32, stopping={"ignore_eos": True}))
        for prompt in prompts
    ]
    assert [call.result().usage.completion_tokens for call in calls] == [32] * 16
    peaks = smol_stack.peak_memory()
    checkpoint = ModelFiles(SMALLEST).require("model.safetensors").stat().st_size
    pool = 256 * 16 * 30 * 2 * 3 * 64 * 2
    assert peaks["executor"] < checkpoint + pool + 700e6
    assert peaks["frontend"] < 300e6
