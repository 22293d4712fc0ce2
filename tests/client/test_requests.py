"""What keywords become on the wire."""

import json

import pydantic
import pytest
from google.protobuf.json_format import MessageToDict

import tokenloom
from tokenloom.v1 import common_pb2
from tokenloom.v1 import inference_pb2 as pb

CHAT = [{"role": "user", "content": "hi"}]


class Weather(pydantic.BaseModel):
    """Looks up the weather."""

    town: str
    days: int


def sent(fake):
    return MessageToDict(fake.requests[-1], preserving_proto_field_name=True)


def test_every_keyword_reaches_its_field_and_zero_is_not_unset(client, fake):
    sampling = {"temperature": 0, "top_k": 0, "top_p": 0.5, "min_p": 0.25, "repetition_penalty": 1.5}
    sampling |= {"presence_penalty": 1, "frequency_penalty": 2}
    stopping = {"max_tokens": 9, "min_tokens": 2, "ignore_eos": True}
    sampling["model_defaults"], stopping["max_reasoning_tokens"] = True, 0
    plain = {"model": "m", "n": 2, "logprobs": 0, "cache_salt": "s", "request_id": "r"}
    renamed = {"stop": "end", "stop_token_ids": [7], "one_of": ["y", "n"], "adapter": "a", "priority": "low"}
    client.generate(
        [1, 2], seed=0, logit_bias={3: -1}, regex=None, **sampling, **stopping, **plain, **renamed
    )
    assert sent(fake) == {
        "prompt": {"tokens": {"ids": [1, 2]}},
        "sampling": {**sampling, "seed": "0", "logit_bias": {"3": -1}},
        "stopping": {**stopping, "strings": ["end"], "token_ids": [7]},
        "constraint": {"one_of": {"values": ["y", "n"]}},
        "adapter": {"name": "a"},
        "priority": "PRIORITY_LOW",
        "return_partial": True,
        **plain,
    }


def test_no_field_of_a_request_lacks_a_keyword():
    parts = [pb.GenerateRequest, common_pb2.Sampling, pb.Stopping, pb.Constraint, pb.Chat]
    fields = {name for part in parts for name in part.DESCRIPTOR.fields_by_name}
    structure = {"prompt", "sampling", "stopping", "constraint", "messages", "return_partial"}
    renamed = {"strings", "token_ids", "tool_mode", "tool_name", "template_args_json"}
    assert fields - structure - renamed <= tokenloom.GenerateOptions.__optional_keys__


@pytest.mark.parametrize(
    "form", [Weather, Weather.model_json_schema(), json.dumps(Weather.model_json_schema())]
)
def test_a_schema_is_a_model_a_dict_or_text_and_keeps_its_key_order(client, fake, form):
    client.generate("p", json_schema=form)
    schema = json.loads(fake.requests[0].constraint.json_schema)
    assert schema == Weather.model_json_schema()
    assert list(schema["properties"]) == ["town", "days"]


def test_an_empty_schema_still_constrains(client, fake):
    client.generate("p", json_schema={})
    assert sent(fake)["constraint"] == {"json_schema": "{}"}


def test_tools_are_models_or_dicts_with_or_without_the_wrapper(client, fake):
    tool = {"name": "now", "parameters": {"type": "object"}}
    tools = [Weather, tool, {"type": "function", "function": tool}]
    client.tokenize(CHAT, tools=tools, tool_choice="now", template_args={"enable_thinking": False})
    chat = fake.requests[0].prompt.chat
    assert (chat.tools[0].name, chat.tools[0].description) == ("Weather", "Looks up the weather.")
    assert json.loads(chat.tools[0].parameters_json)["required"] == ["town", "days"]
    assert chat.tools[1] == chat.tools[2] == pb.Tool(name="now", parameters_json='{"type": "object"}')
    assert (chat.tool_name, chat.template_args_json) == ("now", '{"enable_thinking": false}')
    client.generate(CHAT, tools=tools, tool_choice="required")
    assert fake.requests[1].prompt.chat.tool_mode == pb.TOOL_MODE_REQUIRED


def test_an_answer_replays_as_a_message(client, fake):
    call = pb.ToolCall(id="c1", name="now", arguments_json="{}")
    fake.script["Generate"] = pb.GenerateResponse(
        choices=[pb.Choice(text="t", reasoning="r", tool_calls=[call])]
    )
    client.generate([*CHAT, client.generate(CHAT).choices[0].message])
    replayed = pb.ChatMessage(role="assistant", content="t", reasoning="r", tool_calls=[call])
    assert fake.requests[1].prompt.chat.messages[1] == replayed


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ([-1], {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([{"role": "user", "contents": "typo"}], {}, "prompt"),
        ("p", {"max_tokens": -1}, "max_tokens"),
        ("p", {"priority": "urgent"}, "priority"),
        ("p", {"regex": "a", "json_schema": {}}, "json_schema"),
        ("p", {"json_schema": {"maximum": float("nan")}}, "json_schema"),
        ("p", {"tools": [Weather]}, "tools"),
    ],
)
def test_a_value_that_no_request_can_hold_is_refused_by_name(client, fake, prompt, options, field):
    with pytest.raises(tokenloom.InvalidArgumentError) as caught:
        client.generate(prompt, **options)
    assert (caught.value.reason, caught.value.metadata, fake.requests) == ("BAD_FIELD", {"field": field}, [])


@pytest.mark.parametrize(
    ("prompt", "options", "name"),
    [("p", {"max_token": 1}, "max_token"), (b"p", {}, "prompt"), ("p", {"json_schema": int}, "json_schema")],
)
def test_a_wrong_keyword_or_type_is_a_type_error(client, prompt, options, name):
    with pytest.raises(TypeError, match=name):
        client.generate(prompt, **options)


def test_score_and_embed(client, fake):
    tokens = [pb.TokenLogprob(token_id=4, piece=b"y", logprob=-0.5)]
    fake.script["Score"] = pb.ScoreResponse(results=[{"logprob": -0.5, "tokens": tokens, "is_greedy": True}])
    [score] = client.score("p", ["y", [4]], append_eos=True, top_logprobs=2).results
    assert (score.logprob, score.is_greedy, score.tokens[0].piece) == (-0.5, True, b"y")
    continuations = [{"text": "y"}, {"tokens": {"ids": [4]}}]
    options = {"append_eos": True, "top_logprobs": 2}
    assert sent(fake) == {"prompt": {"text": "p"}, "continuations": continuations, **options}

    fake.script["Embed"] = pb.EmbedResponse(embeddings=[{"values": [1, 2]}], usage={"prompt_tokens": 3})
    answer = client.embed("one text", pooling="mean", normalize=False)
    assert (answer.vectors, answer.usage.prompt_tokens) == (([1, 2],), 3)
    assert sent(fake) == {"inputs": [{"text": "one text"}], "pooling": "POOLING_MEAN", "normalize": False}


def test_admin_calls(client, fake):
    client.clear_prefix_cache(model="m")
    assert sent(fake) == {"model": "m"}
    client.close_session("s1")
    assert sent(fake) == {"id": "s1"}
    client.derive_adapter("old", "new", [1], [0.5])
    assert sent(fake) == {"base": "old", "name": "new", "seeds": ["1"], "weights": [0.5]}
