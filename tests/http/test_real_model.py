"""A real stack's answers over HTTP, against its own gRPC door and against transformers."""

import json
import shutil
from typing import Literal

import numpy as np
import pydantic
import pytest
import torch
from typer.testing import CliRunner

from tests.support.http_door import NAME, QUESTION, Door, copy_with_tools
from tests.support.processes import free_port, stack
from tests.support.tiny_models import CORPUS, load_reference, reference_logprobs
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_cli.main import app

# OpenAI has retired its own /v1/completions, and its client warns of that.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Forecast(pydantic.BaseModel, extra="forbid"):
    sky: Literal["clear", "grey"]
    windy: bool


@pytest.fixture(scope="module")
def real(tiny_model, tmp_path_factory):
    folder, port = copy_with_tools(tiny_model, tmp_path_factory.mktemp("real")), free_port()
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 4, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    flags = ["--http-port", port, "--served-model-name", NAME, "--kv-pages", 256, "--threads", 1]
    with stack(folder, *flags) as service:
        yield Door(service, port, folder)
        assert "Traceback" not in service.log


def test_both_doors_give_the_same_tokens_with_the_models_defaults(real):
    def over_grpc(**sampling):
        request = pb.GenerateRequest(
            model=NAME, prompt={"chat": {"messages": QUESTION}}, sampling={"seed": 7, **sampling}, n=2
        )
        request.stopping.max_tokens = 20
        response = real.service.inference.Generate(request)
        return [(choice.token_ids, choice.text) for choice in response.choices], response.fingerprint

    answer = real.client.chat.completions.create(
        model=NAME, messages=QUESTION, seed=7, n=2, max_tokens=20, extra_body={"return_token_ids": True}
    )
    over_http = (
        [(choice.token_ids, choice.message.content) for choice in answer.choices],
        answer.system_fingerprint,
    )
    assert over_http == over_grpc(model_defaults=True) == over_grpc(temperature=0.6, top_k=4)
    assert over_http != over_grpc()


def test_formats_and_forced_calls_hold_a_random_model(real):
    asked = {"model": NAME, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    chats = real.client.chat.completions
    assert chats.parse(messages=QUESTION, response_format=Forecast, **asked).choices[0].message.parsed.sky
    assert real.client.responses.parse(input="Hi", text_format=Forecast, **asked).output_parsed.sky
    tool = {"type": "function", "function": {"name": "f", "parameters": Forecast.model_json_schema()}}
    answer = chats.create(
        messages=QUESTION, tools=[tool], tool_choice="required", parallel_tool_calls=False, **asked
    )
    (call,) = answer.choices[0].message.tool_calls
    assert Forecast.model_validate_json(call.function.arguments)
    for outputs in {"choice": ["yes", "no"]}, {"regex": "yes|no"}, {"grammar": 'root ::= "yes" | "no"'}:
        answer = real.client.completions.create(
            model=NAME, prompt="<think></think>", extra_body={"structured_outputs": outputs}
        )
        assert answer.choices[0].text in ("yes", "no")


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_prompts_log_probabilities(real, tiny_model, max_tokens):
    extras = {"return_token_ids": True, "ignore_eos": True}
    fields = {"echo": True, "logprobs": 3, "max_tokens": max_tokens, "extra_body": extras}
    answer = real.client.completions.create(model=NAME, prompt=CORPUS[0], **fields)
    (choice,) = answer.choices
    first, *rest = ids = [*real.ids(CORPUS[0]), *choice.token_ids]
    expected, columns = reference_logprobs(load_reference(tiny_model), [first], rest), choice.logprobs
    assert (columns.token_logprobs[0], columns.top_logprobs[0]) == (None, None)
    assert columns.token_logprobs[1:] == pytest.approx(expected[range(len(rest)), rest].tolist(), abs=0.02)
    best = [sorted(top.values(), reverse=True)[:3] for top in columns.top_logprobs[1:]]
    assert np.allclose(best, expected.topk(3).values, atol=0.02)
    prompt = list(zip(columns.tokens, columns.text_offset, strict=True))[: len(ids) - max_tokens]
    assert all(choice.text.startswith(token, offset) for token, offset in prompt)
    assert (answer.usage.total_tokens, choice.finish_reason) == (len(ids), "length")


def test_embeddings_are_the_same_as_floats_and_as_base64(real, tiny_model):
    embed = real.client.embeddings.create
    packed, plain = embed(model=NAME, input=CORPUS), embed(model=NAME, input=CORPUS, encoding_format="float")
    vectors = np.float32([each.embedding for each in packed.data])
    assert np.array_equal(vectors, np.float32([each.embedding for each in plain.data]))
    assert packed.usage.prompt_tokens == sum(len(real.ids(text)) for text in CORPUS)
    with torch.no_grad():
        state = load_reference(tiny_model).model(torch.tensor([real.ids(CORPUS[1])])).last_hidden_state[0, -1]
    assert np.allclose(vectors[1], state / state.norm(), atol=0.005)
    (short,) = embed(model=NAME, input=real.ids(CORPUS[1]), dimensions=8).data
    assert np.allclose(short.embedding, vectors[1, :8] / np.linalg.norm(vectors[1, :8]), atol=1e-6)


def test_bench_measures_through_a_url(real, tmp_path):
    def bench(*flags):
        return CliRunner().invoke(app, ["bench", "--address", *map(str, flags)], catch_exceptions=False)

    flags = ["--requests", 4, "--output-tokens", 9, "--json", "-"]
    result = bench(real.url, "--concurrency", "2,1", "--prompt-tokens", 40, "--shared-prefix", 32, *flags)
    alone = json.loads(result.stdout)[1]
    assert (alone["prompt_tokens"], alone["output_tokens"], alone["cached_tokens"]) == (160, 36, 3 * 32)
    assert alone["ttft_ms"]["p50"] > 0
    (path := tmp_path / "p.jsonl").write_text(f'{json.dumps(QUESTION)}\n"{"x " * 600}"\n')
    result = bench(f"{real.url}/v1/", "--rate", 100, "--prompts", path, *flags)
    (report,) = json.loads(result.stdout)
    assert (result.exit_code, report["completed"], report["failures"]) == (1, 2, {"HTTP 400": 2})
    result = bench(real.url, "--model", "other")
    assert result.exit_code == 1 and "HTTP 404: model 'other' isn't served" in result.stderr


def test_lm_eval_scores_a_task_as_its_transformers_back_end_does(real, tiny_model, tmp_path, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    words = " ".join(CORPUS).split()
    rows = [{"text": " ".join(words[:at]), "choices": words[at : at + 4], "label": 0} for at in range(2, 26)]
    config = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "text",
    }
    choosing = {"task": "choose", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    choosing |= {"doc_to_choice": "choices", "doc_to_target": "label"}
    writing = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    writing |= {"generation_kwargs": {"until": ["e"], "max_gen_toks": 4, "do_sample": False}}
    writing |= {"metric_list": [{"metric": "exact_match"}]}

    def run(model):
        tasks = {own["task"]: ConfigurableTask(config=config | own) for own in (choosing, writing)}
        found = lm_eval.evaluate(model, tasks, bootstrap_iters=0)
        answers = {name: [s["filtered_resps"] for s in samples] for name, samples in found["samples"].items()}
        return found["results"]["choose"]["acc,none"], np.array(answers["choose"], float), answers["write"]

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    served = {"base_url": f"{real.url}/v1/completions", "model": NAME, "tokenizer": str(folder)}
    ours = run(LocalCompletionsAPI(**served, tokenizer_backend="huggingface", batch_size=16, max_length=512))
    theirs = run(HFLM(str(folder), device="cpu", dtype="float32", batch_size=16))
    assert 0 < ours[0] == theirs[0] < 1
    assert np.allclose(ours[1], theirs[1], atol=0.02)
    assert ours[2] == theirs[2]
