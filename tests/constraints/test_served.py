"""Constraints and tool calls through both processes."""

import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import tokenloom
from tests.support import text_models as tm
from tests.support.processes import stack
from tests.support.schemas import SCHEMAS, WORD, array, check, record
from tokenloom.v1 import inference_pb2

EXAMPLES = Path(__file__).parents[2] / "examples"
ASK = [{"role": "user", "content": "Answer in JSON."}]
TOOLS = [{"name": "note", "parameters": record(words=array(WORD, minItems=3))}, {"name": "ping"}]


@pytest.fixture(scope="module")
def ranks_stack(tiny_model, tmp_path_factory):
    """On the other tokenizer back end, and with too few pages for four long choices."""
    flag = tm.write_tiktoken(tmp_path_factory.mktemp("ranks"), tm.load(tiny_model))
    with stack(tiny_model, "--tokenizer", flag, "--kv-pages", 20) as service:
        yield service


@pytest.fixture
def client(tiny_stack):
    with tokenloom.Client(tiny_stack.address) as client:
        yield client


def both_ways(client, prompt, **options):
    """The first choice, which must be the same from Generate and from GenerateStream."""
    whole = client.generate(prompt, seed=1, **options)
    streamed = client.generate_with_callback(prompt, lambda _: tokenloom.Continue, seed=1, **options)
    assert streamed.choices == whole.choices
    return whole.choices[0]


@pytest.mark.parametrize(("service", "choices"), [("smol_stack", 1), ("ranks_stack", 3)])
def test_every_finished_answer_fits_its_schema(request, service, choices):
    with tokenloom.Client(request.getfixturevalue(service).address) as client, ThreadPoolExecutor(16) as pool:

        def answer(index):
            options = {"temperature": 1.3, "seed": index, "max_tokens": 64 * choices, "n": choices}
            return client.generate(ASK, json_schema=SCHEMAS[index], **options).choices

        finished = set()
        for index, answers in enumerate(pool.map(answer, range(len(SCHEMAS)))):
            for choice in answers:
                if choice.finish_reason != "length":
                    assert choice.finish_reason == "stop"
                    check(choice.text, SCHEMAS[index])
                    finished.add(index)
    assert len(finished) >= 50


def test_constrained_choices_are_the_same_after_preemption_and_on_either_back_end(client, ranks_stack):
    schema = array({"type": "string", "minLength": 30, "maxLength": 30}, minItems=3)
    options = {"json_schema": schema, "n": 4, "seed": 5}
    before = ranks_stack.stats().preemptions
    with tokenloom.Client(ranks_stack.address) as crowded:
        choices = crowded.generate(ASK, **options).choices
    assert ranks_stack.stats().preemptions > before
    assert choices == client.generate(ASK, **options).choices
    assert len({choice.text for choice in choices}) == 4
    for choice in choices:
        check(choice.text, schema)


def test_a_million_of_one_character_harms_nothing_on_tiktoken(ranks_stack):
    with tokenloom.Client(ranks_stack.address) as client:
        running = client.stream(ASK, max_tokens=200, ignore_eos=True)
        for call in (client.generate, client.tokenize):
            with pytest.raises(tokenloom.InvalidArgumentError):
                call("a" * 1_000_000)
        assert sum(len(delta.token_ids) for delta in running) == 200
        assert both_ways(client, ASK, one_of=["中 😀"]).text == "中 😀"


@pytest.mark.parametrize("schema", [{"type": "string", "pattern": "(a"}, {"properties": {"a": "string"}}])
def test_a_broken_schema_is_refused_before_any_token(client, schema):
    for options in (
        {"json_schema": schema},
        {"tools": [{"name": "f", "parameters": record(x=schema)}], "tool_choice": "f"},
    ):
        with pytest.raises(tokenloom.InvalidArgumentError) as caught:
            next(iter(client.stream(ASK, n=2, **options)))
        assert caught.value.reason == "BAD_CONSTRAINT"
    assert client.generate(ASK, regex="ok").text == "ok"


def test_a_favoured_stop_id_waits_for_the_end_of_the_json(client):
    [stop_id] = client.tokenize("x")
    choice = both_ways(
        client, ASK, json_schema=record(a=WORD), stop_token_ids=[stop_id], logit_bias={stop_id: 100}
    )
    assert choice.finish_reason == "stop"
    check(choice.text, record(a=WORD))


def test_a_stop_string_waits_until_the_text_before_it_satisfies_the_constraint(client):
    choice = both_ways(client, ASK, json_schema=record(a=WORD, b=WORD), stop=[",", "}"])
    assert (choice.finish_reason, choice.stop_string) == ("stop", "")
    check(choice.text, record(a=WORD, b=WORD))
    choice = both_ways(client, ASK, regex="a,b(,c)*", stop=[","], logit_bias={2: -100})
    assert (choice.text, choice.finish_reason, choice.stop_string) == ("a,b", "stop", ",")


@pytest.mark.parametrize("options", [{"min_tokens": 50}, {"ignore_eos": True}])
@pytest.mark.parametrize("value", ["done", ""])
def test_a_completed_constraint_ends_the_choice_whatever_else_is_set(client, options, value):
    choice = both_ways(client, ASK, one_of=[value], **options)
    assert (choice.text, choice.finish_reason) == (value, "stop")


def test_a_named_tool_is_called_and_max_tokens_can_cut_the_call(smol_stack):
    with tokenloom.Client(smol_stack.address) as client:
        assert both_ways(client, ASK, tools=TOOLS, tool_choice="ping").tool_calls[0].arguments_json == "{}"
        whole = both_ways(client, ASK, tools=TOOLS, tool_choice="note")
        [call] = whole.tool_calls
        assert (whole.finish_reason, whole.text) == ("tool_calls", "")
        check(call.arguments_json, TOOLS[0]["parameters"])

        pieces = tm.smol().pieces
        count = next(at for at, token_id in enumerate(whole.token_ids) if b"[" in pieces[token_id]) + 1
        cut = both_ways(client, ASK, tools=TOOLS, tool_choice="note", max_tokens=count)
    unfinished = cut.tool_calls[0].arguments_json
    assert cut.finish_reason == "length" and "[" in unfinished and call.arguments_json.startswith(unfinished)
    assert cut.tool_calls == (dataclasses.replace(call, arguments_json=unfinished),)


def run_example(name, address, *arguments, source=None):
    command = [sys.executable, EXAMPLES / name, "--address", address, *arguments]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


def test_the_extraction_example_writes_one_record_for_each_line(smol_stack):
    lines = [
        "Maria Lopez ordered 3 lamps, to be sent to Madrid.",
        "Far too long. " * 3000,
        "Please ship 12 chairs to Tom Reed in Oslo.",
    ]
    output = run_example("extract.py", smol_stack.address, source="\n".join(lines))
    first, failed, second = map(json.loads, output.splitlines())
    assert "tokens" in failed["error"]
    assert (first["quantity"], first["city"]) == (3, "Madrid")
    assert (second["quantity"], second["city"]) == (12, "Oslo")


def test_the_tool_loop_example_runs_the_tool_and_answers_from_it(smol_stack):
    call, answer = run_example("tool_loop.py", smol_stack.address, "What is the weather in Oslo?").split(
        "\n", 1
    )
    assert call.startswith('get_weather({"city": "Oslo"}) -> ')
    assert "snow" in answer


def test_a_grammar_that_only_a_stop_id_could_continue_fails_its_own_request(client):
    with pytest.raises(tokenloom.InvalidArgumentError) as caught:
        list(client.stream(ASK, regex="1#2", stop_token_ids=client.tokenize("#")))
    assert (caught.value.reason, caught.value.partial.text) == ("BAD_CONSTRAINT", "1")
    assert client.generate(ASK, regex="1#2").text == "1#2"


def test_callers_that_give_up_take_their_costly_grammars_with_them(tiny_stack):
    def submit(more):
        request = inference_pb2.GenerateRequest(
            prompt={"text": "a"}, constraint={"regex": "b?" * (100_000 + more)}
        )
        return tiny_stack.inference.Generate.future(request, timeout=1)

    codes = {call.code() for call in [submit(more) for more in range(64)]}
    assert codes == {grpc.StatusCode.DEADLINE_EXCEEDED}
    # It is the same tenant's, so it would otherwise wait for minutes.
    request = inference_pb2.GenerateRequest(prompt={"text": "a"}, constraint={"regex": "after them"})
    assert tiny_stack.inference.Generate(request, timeout=30).choices[0].text == "after them"
