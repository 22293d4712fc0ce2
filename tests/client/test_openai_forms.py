"""What users of the openai package already have."""

import copy
import dataclasses
import json
import pickle

import openai
import pydantic
import pytest
from openai.lib._parsing import type_to_response_format_param
from openai.types.chat import ChatCompletionMessage

import tokenloom
from tokenloom.v1 import inference_pb2 as pb

CHAT = [{"role": "user", "content": "hi"}]
CALL = {"id": "c1", "type": "function", "function": {"name": "now", "arguments": '{"é": 1}'}}
SENT_CALL = pb.ToolCall(id="c1", name="now", arguments_json='{"é": 1}')
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}


class Weather(pydantic.BaseModel):
    town: str


def test_openais_messages_pass_as_objects_and_as_dicts(client, fake):
    answer = ChatCompletionMessage(
        role="assistant", tool_calls=[CALL], annotations=[], reasoning_content="hm"
    )
    decoded = {**CALL, "function": {"name": "now", "arguments": {"é": 1}}}
    result = {
        "role": "tool",
        "name": "now",
        "tool_call_id": "c1",
        "content": [{"type": "text", "text": "noon"}],
    }
    client.generate([answer, answer.model_dump(), {**answer.model_dump(), "tool_calls": [decoded]}, result])
    assert list(fake.requests[0].prompt.chat.messages) == [
        *[pb.ChatMessage(role="assistant", reasoning="hm", tool_calls=[SENT_CALL])] * 3,
        pb.ChatMessage(role="tool", tool_call_id="c1", content="noon"),
    ]


def test_text_parts_are_joined_and_pictures_stay_parts(client, fake):
    text = {"type": "text", "text": "a "}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H", "detail": "low"}}
    client.generate(
        [{"role": "developer", "content": [text, text]}, {"role": "user", "content": [text, picture]}]
    )
    assert list(fake.requests[0].prompt.chat.messages) == [
        pb.ChatMessage(role="system", content="a a "),
        pb.ChatMessage(role="user", parts=[{"text": "a "}, {"image": b"PNG"}]),
    ]


def test_a_returned_message_survives_json_and_keeps_its_attributes(client, fake):
    fake.script["Generate"] = pb.GenerateResponse(choices=[pb.Choice(text="t", tool_calls=[SENT_CALL])])
    [choice] = client.generate(CHAT).choices
    [call] = choice.message["tool_calls"]
    assert (call.id, call.name, call.arguments) == ("c1", "now", {"é": 1})
    assert dataclasses.asdict(call) == {"index": 0, "id": "c1", "name": "now", "arguments_json": '{"é": 1}'}
    assert {choice, copy.deepcopy(choice), pickle.loads(pickle.dumps(choice))} == {choice}
    stored = json.loads(json.dumps(choice.message))
    assert ChatCompletionMessage.model_validate(stored).tool_calls[0].function.name == "now"
    client.generate([stored, choice.message, {**stored, "tool_calls": [dataclasses.asdict(call)]}])
    expected = pb.ChatMessage(role="assistant", content="t", tool_calls=[SENT_CALL])
    assert list(fake.requests[1].prompt.chat.messages) == [expected] * 3


def test_strict_tools_and_tool_choice_objects(client, fake):
    tools = [openai.pydantic_function_tool(Weather), {"type": "function", "name": "now", "description": None}]
    choice = {"type": "function", "function": {"name": "auto"}}
    client.generate(CHAT, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    chat = fake.requests[0].prompt.chat
    assert [(tool.name, tool.strict) for tool in chat.tools] == [("Weather", True), ("now", False)]
    assert (chat.tool_name, chat.HasField("parallel_tool_calls")) == ("auto", True)


def test_auto_is_sent_only_where_it_differs_from_no_choice(client, fake):
    for options in {"tool_choice": "auto", "regex": "a"}, {"tool_choice": "auto"}, {"regex": "a"}:
        client.generate(CHAT, tools=[Weather], **options)
    assert [request.prompt.chat.tool_mode for request in fake.requests] == [pb.TOOL_MODE_AUTO, 0, 0]


@pytest.mark.parametrize("keyword", ["json_schema", "response_format"])
def test_a_wrapped_schema_is_enforced_and_not_taken_for_an_empty_one(client, fake, keyword):
    wrapper = {"name": "n", "strict": True, "schema": SCHEMA}
    outer = {"type": "json_schema", "json_schema": wrapper}
    for form in SCHEMA, wrapper, json.dumps(wrapper), outer, {"type": "json_schema", **wrapper}:
        client.generate("p", **{keyword: form})
        assert json.loads(fake.requests[-1].constraint.json_schema) == SCHEMA
    client.generate("p", **{keyword: type_to_response_format_param(Weather)})
    assert json.loads(fake.requests[-1].constraint.json_schema)["required"] == ["town"]


def test_the_other_response_formats(client, fake):
    for kind in "text", "json_object":
        client.generate("p", response_format={"type": kind})
    assert [request.constraint.json_schema for request in fake.requests] == ["", '{"type": "object"}']


def said(**fields):
    return {"prompt": [*CHAT, {"role": "user", **fields}]}


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        (said(contents="typo"), "prompt[1].contents"),
        (said(content=5), "prompt[1].content"),
        (said(content=["a", {"type": "input_audio", "input_audio": {}}]), "prompt[1].content[1]"),
        (said(content=[{"image_url": {"url": "https://host.example/a"}}]), "prompt[1].content[0].image_url"),
        (said(function_call={"name": "now"}), "prompt[1].function_call"),
        (said(tool_calls=[CALL, {"function": {"name": 5}}]), "prompt[1].tool_calls[1].name"),
        ({"tools": [Weather, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [{"name": "a", "params": {}}]}, "tools[0].params"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        ({"json_schema": {"name": "n", "strict": True}}, "json_schema.schema"),
    ],
)
def test_an_error_names_the_place(client, fake, arguments, place):
    with pytest.raises((tokenloom.InvalidArgumentError, TypeError)) as caught:
        client.generate(**{"prompt": CHAT, **arguments})
    assert str(caught.value).removeprefix("BAD_FIELD: ").split()[0].rstrip(":") == place
    assert fake.requests == []
