"""Reasoning and parsed calls through both processes, from a model that recites a script."""

import itertools
import json

import grpc
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tokenloom
from tests.support import text_models as tm
from tests.support.processes import stack
from tests.support.tiny_models import CHAT_TEMPLATE, EOS_ID, SHAPES
from tokenloom.v1 import inference_pb2, inference_pb2_grpc

# Each string is one token, and a script starts with the last token of a prompt.
THINKS = ["<go>", "<think>", "The Answer", " is 4.", "</think>", "\n\n", "Four.", " Answer:", " 4!"]
CALLS = [
    "<act>",
    "On it.",
    "<tool_call>",
    '\n{"name": "f",',
    ' "arguments": {"s": "',
    "}</tool_",
    'call>"}}\n',
    "</tool_call>",
]
TEMPLATE = CHAT_TEMPLATE + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else cue or '<go>' }}"
ASK = [{"role": "user", "content": "2 + 2?"}]
SCHEMA = {"const": {"sum": 4}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tm.write_byte_level(tmp_path_factory.mktemp("reciter"), TEMPLATE, added=THINKS + CALLS)
    pieces = tm.load(folder).pieces
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(pieces), eos_token_id=EOS_ID, **SHAPES["llama"]))
    with torch.no_grad():
        # The embedding drowns out the layers, so the next token depends on the last one alone.
        embedding = model.model.embed_tokens.weight.normal_()
        for script in (THINKS, CALLS):
            ids = [pieces.index(token.encode()) for token in script]
            for token_id, successor in itertools.pairwise([*ids, EOS_ID]):
                model.lm_head.weight[successor] += embedding[token_id]
    model.save_pretrained(folder)
    with stack(folder, "--kv-pages", 64) as service:
        yield service


@pytest.fixture
def client(service):
    with tokenloom.Client(service.address) as client:
        yield client


def ask(client, **options):
    options |= {"temperature": 0, "max_tokens": 60}
    [choice] = client.generate(ASK, **options).choices
    assert client.generate_with_callback(ASK, lambda _: tokenloom.Continue, **options).choices == (choice,)
    return choice


def test_a_stop_string_ends_the_answer_but_not_the_reasoning(client):
    choice = ask(client, stop=["Answer"])
    assert (choice.reasoning, choice.text, choice.stop_string) == ("The Answer is 4.", "Four. ", "Answer")


@pytest.mark.parametrize(
    ("variables", "reasoning"),
    [({}, "The Answer is 4."), ({"cue": "<think>"}, "The Answer is 4."), ({"enable_thinking": False}, "")],
    ids=["model opens", "template opens", "turned off"],
)
def test_a_constraint_starts_when_the_reasoning_ends(client, variables, reasoning):
    choice = ask(client, json_schema=SCHEMA, template_args=variables)
    assert (choice.reasoning, json.loads(choice.text), choice.finish_reason) == (
        reasoning,
        {"sum": 4},
        "stop",
    )


def test_reasoning_ends_at_its_limit_and_is_counted(service):
    request = inference_pb2.GenerateRequest(prompt={"chat": {"messages": ASK}}, sampling={"temperature": 0})
    with grpc.insecure_channel(service.address) as channel:
        generate = inference_pb2_grpc.InferenceServiceStub(channel).Generate
        assert generate(request).usage.reasoning_tokens == 2
        request.stopping.max_reasoning_tokens = 1
        response = generate(request)
    [choice] = response.choices
    assert (choice.reasoning, choice.text, response.usage.reasoning_tokens) == (
        "The Answer",
        "Four. Answer: 4!",
        1,
    )


def test_a_forced_call_comes_after_the_reasoning(client):
    choice = ask(client, tools=[{"name": "f", "parameters": SCHEMA}], tool_choice="f")
    assert (choice.reasoning, choice.text) == ("The Answer is 4.", "")
    assert choice.tool_calls[0].arguments == {"sum": 4}


def test_a_call_that_the_model_chooses_keeps_a_closing_tag_in_its_string(client):
    choice = ask(client, tools=[{"name": "f"}], template_args={"cue": "<act>"})
    assert (choice.text, choice.finish_reason) == ("On it.", "tool_calls")
    assert [(call.name, call.arguments) for call in choice.tool_calls] == [("f", {"s": "}</tool_call>"})]
