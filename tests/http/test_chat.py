"""Chat Completions and Responses, through OpenAI's client and LangChain."""

import itertools
import json
import typing

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.http_door import NAME, QUESTION, WEATHER, call_text, data_of
from tests.support.scripted_executor import HOLD, drawn
from tests.support.tiny_models import EOS_ID
from tokenloom.v1 import common_pb2
from tokenloom_common.failures import RequestError

# OpenAI has retired its own /v1/completions, and its client warns of that.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
TOOLS = [{"type": "function", "function": WEATHER}]
TWO_CALLS = f"<think>Both.</think>Let me look.{call_text('Oslo')}{call_text('Rome')}"


class Place(pydantic.BaseModel):
    town: str


def chat(door, *script, **fields):
    fields = {"model": NAME, "messages": QUESTION, "max_tokens": 400, **fields}
    return door.client.chat.completions.create(extra_headers=door.script(*script), **fields)


def streamed(door, *script, **fields):
    fields = {"model": NAME, "messages": QUESTION, **fields}
    with door.client.chat.completions.stream(extra_headers=door.script(*script), **fields) as stream:
        return stream.get_final_completion()


def events(door, path, *script, **body):
    response = door.http.post(path, json={"stream": True, **body}, headers=door.script(*script))
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return data_of(response.text.split("\n"))


def test_a_whole_answer_fits_openais_schema(door):
    headers = door.script("Hello, wörld 🧵", "Bye")
    body = {"messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 2}
    response = door.http.post("/v1/chat/completions", json=body, headers=headers)
    answer = ChatCompletion.model_validate(response.json())
    assert (answer.id, answer.model) == (f"chatcmpl-{headers['x-request-id']}", NAME)
    assert response.headers["x-request-id"] == headers["x-request-id"]
    assert [(c.index, c.message.content, c.finish_reason) for c in answer.choices] == [
        (0, "Hello, wörld 🧵", "stop"),
        (1, "Bye", "stop"),
    ]
    entries = answer.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hello, wörld 🧵<|im_end|>"
    assert [-entry.logprob for entry in entries[:-1]] == door.ids("Hello, wörld 🧵")
    assert {tuple(top.logprob for top in entry.top_logprobs) for entry in entries} == {(-1, -2)}
    usage = answer.usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (len(door.work.prompt), 1)
    assert usage.total_tokens - usage.prompt_tokens == len(entries) + len(door.ids("Bye")) + 1


@pytest.mark.parametrize("fields", [{"logprobs": True, "top_logprobs": 3}, {"stop": "l"}, {"tools": TOOLS}])
def test_a_stream_adds_up_to_the_whole_answer(door, fields):
    script = TWO_CALLS, "A wörld 🧵 of lace"
    if "tools" in fields:
        fields = {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]}
    whole, joined = (ask(door, *script, n=2, **fields) for ask in (chat, streamed))
    for ours, theirs in zip(whole.choices, joined.choices, strict=True):
        assert (ours.finish_reason, ours.logprobs) == (theirs.finish_reason, theirs.logprobs)
        said = [
            (
                m.content,
                getattr(m, "reasoning", ""),
                [(c.id, c.function.arguments) for c in m.tool_calls or ()],
            )
            for m in (ours.message, theirs.message)
        ]
        assert said[0] == said[1]


def test_choices_keep_their_places_when_a_later_one_starts_first(door):
    headers = door.script([HOLD], "b")
    fields = {"model": NAME, "messages": QUESTION, "n": 2, "extra_headers": headers}
    with door.client.chat.completions.stream(**fields) as stream:
        door.executor.scripts[headers["x-request-id"]][0] = [*door.ids("a"), EOS_ID]
        texts = [(each.index, each.message.content) for each in stream.get_final_completion().choices]
    assert texts == [(0, "a"), (1, "b")]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses"])
def test_unicodes_line_breaks_do_not_cut_an_event(door, path):
    text, body = "a\x85\u2028\u2029b", {"input" if "responses" in path else "prompt": "Hi", "stream": True}
    response = door.http.post(path, json=body, headers=door.script(text))
    found = [each for each in data_of(response.iter_lines()) if each != "[DONE]"]
    assert "".join(e["choices"][0]["text"] if "choices" in e else e.get("delta", "") for e in found) == text


def test_chunks_open_with_the_role_and_close_with_the_usage(door):
    options = {"include_usage": True}
    *chunks, done = events(door, "/v1/chat/completions", "Hello", messages=QUESTION, stream_options=options)
    *deltas, last = map(ChatCompletionChunk.model_validate, chunks)
    assert done == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1
    assert [d.choices[0].delta.role for d in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [d.choices[0].finish_reason for d in deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert all(chunk["usage"] is None for chunk in chunks[:-1])
    assert (last.choices, last.usage.completion_tokens) == ([], len(door.ids("Hello")) + 1)
    assert all(
        "usage" not in chunk for chunk in events(door, "/v1/chat/completions", "Hi", messages=QUESTION)
    )


@pytest.mark.parametrize("body", [{"messages": QUESTION}, {"prompt": "the fox"}])
def test_continuous_usage_counts_the_tokens_sent_so_far(door, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = events(
        door, path, **body, stream_options=options, return_token_ids=True, max_tokens=9, seed=4
    )
    ids = [chunk["choices"][0].get("token_ids", []) for chunk in chunks]
    assert [token for part in ids for token in part] == drawn(4, 0, 9)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [*itertools.accumulate(map(len, ids))]
    assert {chunk["usage"]["prompt_tokens"] for chunk in (*chunks, last)} == {len(door.work.prompt)}
    assert (chunks[0] | chunks[0]["choices"][0])["prompt_token_ids"] == door.work.prompt


def test_every_sampling_field_reaches_the_executor(door):
    extras = {"top_k": 7.0, "min_p": 0.125, "repetition_penalty": 1.5, "min_tokens": 2, "ignore_eos": True}
    fields = {"temperature": 0.5, "top_p": 0.75, "presence_penalty": 1, "frequency_penalty": -1}
    more = {"stop_token_ids": [9], "priority": -3, "cache_salt": "s"}
    answer = chat(
        door, **fields, seed=-1, logit_bias={"5": -100}, max_completion_tokens=3, extra_body=extras | more
    )
    work = door.work
    work.sampling.model_defaults = False
    assert work.sampling == common_pb2.Sampling(
        **fields, top_k=7, min_p=0.125, repetition_penalty=1.5, seed=2**64 - 1, logit_bias={5: -100}
    )
    assert (work.max_tokens, work.min_tokens, work.ending_ids) == (3, 2, [9])
    assert (work.priority, answer.choices[0].finish_reason) == (common_pb2.PRIORITY_HIGH, "length")
    chat(door, "Hi", extra_body={"priority": 1, "top_k": -1})
    assert (door.work.priority, door.work.sampling.top_k) == (common_pb2.PRIORITY_LOW, 0)
    assert door.work.cache_scope != work.cache_scope


def test_fields_that_change_nothing_are_accepted(door):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": True, "modalities": ["text"], "tools": []}
    nulls = dict.fromkeys(["stop", "audio", "seed", "response_format", "temperature", "tool_choice"])
    assert chat(door, "Hi", extra_body=harmless | nulls | {"best_of": 1}).choices[0].message.content == "Hi"


def test_parts_and_the_developer_role_render_as_plain_messages_do(door):
    chat(door, "a", messages=[{"role": "system", "content": "Be brief"}, *QUESTION])
    plain = door.prompt
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief"}]
    chat(door, "a", messages=[{"role": "developer", "content": parts}, *QUESTION])
    assert door.prompt == plain and "system\nBe brief<|im_end|>" in plain


def test_a_stop_string_is_named_and_can_be_kept(door):
    cut = chat(door, "one, two", stop=[","]).choices[0]
    assert (cut.message.content, cut.finish_reason, cut.stop_reason) == ("one", "stop", ",")
    kept = chat(door, "one, two", stop=",", extra_body={"include_stop_str_in_output": True})
    assert kept.choices[0].message.content == "one,"


def test_reasoning_comes_under_both_names_and_is_counted(door):
    answer = chat(door, "<think>Hmm.</think>Yes")
    message = answer.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Hmm.", "Hmm.", "Yes")
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high"}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_effort_and_template_arguments_switch_reasoning_off(door, fields, thinks):
    chat(door, "a", extra_body=fields)
    assert door.prompt.endswith("assistant\n" if thinks else "<think></think>")


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_tool_loop_sends_the_returned_message_back(door, ask):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    choice = ask(door, TWO_CALLS, tools=tools).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
    assert [json.loads(call.function.arguments) for call in calls] == [{"town": "Oslo"}, {"town": "Rome"}]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"{at} °C"} for at, call in enumerate(calls)
    ]
    for message in choice.message, choice.message.model_dump():
        final = ask(door, "Cold.", tools=tools, messages=[*QUESTION, message, *results])
        assert final.choices[0].message.content == "Cold."
        assert f"assistant\n{TWO_CALLS}<|im_end|>\n<|im_start|>tool\n0 °C" in door.prompt


def test_only_a_calls_first_delta_has_its_id_and_name(door):
    chunks = events(door, "/v1/chat/completions", TWO_CALLS, messages=QUESTION, tools=TOOLS)[:-1]
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    groups = [list(group) for _, group in itertools.groupby(deltas, lambda call: call["index"])]
    assert [(first["index"], first["type"], first["function"]["name"]) for first, *_ in groups] == [
        (0, "function", "weather"),
        (1, "function", "weather"),
    ]
    assert all(set(later) == {"index", "function"} for _, *rest in groups for later in rest)


def test_the_tool_choice_decides_what_may_be_called(door):
    tools = [*TOOLS, {"type": "function", "function": {"name": "clock"}}]
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    for choice, names in ("required", ["clock", "weather"]), (clock, ["clock"]), (allowed, ["clock"]):
        chat(door, "", tools=tools, tool_choice=choice, response_format={"type": "json_object"})
        assert [name for name in ("clock", "weather") if name in door.work.grammar] == names
    assert not chat(door, call_text("Oslo"), tools=tools, tool_choice="none").choices[0].message.tool_calls
    one = chat(door, TWO_CALLS, tools=tools, parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1


def test_with_tools_and_a_format_the_model_may_do_either(door):
    tool = openai.pydantic_function_tool(Place, name="weather")

    def parse(text):
        fields = {"model": NAME, "messages": QUESTION, "tools": [tool], "response_format": Place}
        return (
            door.client.chat.completions.parse(**fields, extra_headers=door.script(text)).choices[0].message
        )

    assert parse('{"town": "Oslo"}').parsed == Place(town="Oslo")
    called = parse(call_text("Rome"))
    assert (called.content, called.tool_calls[0].function.parsed_arguments) == (None, Place(town="Rome"))


def test_an_adapter_is_chosen_by_its_name(door):
    assert (chat(door, "Arr", model="pirate").model, door.work.adapter.name) == ("pirate", "pirate")
    assert [(m.id, m.parent, m.max_model_len) for m in door.client.models.list()] == [
        (NAME, None, 1024),
        ("pirate", NAME, 1024),
    ]
    assert door.client.models.retrieve(NAME).id == NAME
    for missing in lambda: door.client.models.retrieve("gpt-4"), lambda: chat(door, model="gpt-4"):
        with pytest.raises(openai.NotFoundError) as caught:
            missing()
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_langchain_streams_calls_tools_and_parses(door):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    def model(text, **options):
        base = {"base_url": f"{door.url}/v1", "api_key": "-", "model": NAME, "max_retries": 0}
        direct = openai.DefaultHttpxClient(trust_env=False)
        return ChatOpenAI(**base, default_headers=door.script(text), http_client=direct, **options)

    assert "".join(chunk.content for chunk in model("A wörld").stream("Hi")) == "A wörld"
    assert model('{"town": "Oslo"}').with_structured_output(Place).invoke("Hi") == Place(town="Oslo")
    for options in {}, {"use_responses_api": True}, {"use_responses_api": True, "streaming": True}:
        asked = model(call_text("Oslo"), **options).bind_tools(TOOLS).invoke("Hi")
        (call,) = asked.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"town": "Oslo"})
        history = [HumanMessage("Hi"), asked, ToolMessage("3 °C", tool_call_id=call["id"], name="weather")]
        answer = model("Cold.", **options).bind_tools(TOOLS).invoke(history)
        assert (answer.text, answer.usage_metadata["input_tokens"]) == ("Cold.", len(door.work.prompt))
        assert f"{call_text('Oslo')}<|im_end|>\n<|im_start|>tool\n3 °C" in door.prompt


def respond(door, *script, **fields):
    fields = {"model": NAME, "input": "Hi", **fields}
    return door.client.responses.create(extra_headers=door.script(*script), **fields)


def test_a_response_fits_openais_schema(door):
    body = {"instructions": "Be brief", "input": [{"role": "developer", "content": "Really"}, *QUESTION]}
    body |= {"top_logprobs": 1, "metadata": {"a": "b"}, "tools": [{"type": "function", **WEATHER}]}
    form = {"type": "json_schema", "name": "any", "schema": {}, "strict": True}
    shaped = door.http.post(
        "/v1/responses", json={"input": "a", "text": {"format": form}}, headers=door.script("1")
    )
    assert shaped.json()["text"] == {"format": form}
    answer = Response.model_validate(
        door.http.post("/v1/responses", json=body, headers=door.script("Yes")).json()
    )
    assert "system\nBe brief\n\nReally<|im_end|>" in door.prompt
    assert (answer.status, answer.output_text, answer.model, answer.metadata) == (
        "completed",
        "Yes",
        NAME,
        {"a": "b"},
    )
    assert "".join(entry.token for entry in answer.output[0].content[0].logprobs).startswith("Yes")
    assert (answer.usage.input_tokens, answer.tools[0].name) == (len(door.work.prompt), "weather")
    cut = respond(door, "a long answer", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_responses_events_come_in_their_order(door):
    found = events(door, "/v1/responses", TWO_CALLS, input="Hi", tools=[{"type": "function", **WEATHER}])
    kinds = typing.get_args(typing.get_args(ResponseStreamEvent)[0])
    schemas = {typing.get_args(kind.model_fields["type"].annotation)[0]: kind for kind in kinds}
    for event in found:
        schemas[event["type"]].model_validate(event)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))

    def item(text, part=True):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    call = item("function_call_arguments", part=False)
    names = [
        "created",
        "in_progress",
        *item("reasoning_text"),
        *item("output_text"),
        *call,
        *call,
        "completed",
    ]
    assert [name for name, _ in itertools.groupby(e["type"] for e in found)] == [
        f"response.{n}" for n in names
    ]
    output = found[-1]["response"]["output"]
    assert output == [event["item"] for event in found if event["type"] == "response.output_item.done"]
    texts = ["".join(e.get("delta", "") for e in found if e.get("item_id") == each["id"]) for each in output]
    assert texts == ["Both.", "Let me look.", '{"town": "Oslo"}', '{"town": "Rome"}']
    assert texts == [each.get("arguments") or each["content"][0]["text"] for each in output]


def test_a_responses_output_can_be_sent_back_as_one_turn(door):
    tools = [{"type": "function", **WEATHER}]
    first = respond(door, TWO_CALLS, tools=tools)
    calls = [item for item in first.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "3 °C"} for call in calls]
    fields = {"model": NAME, "input": [*QUESTION, *first.output, *results], "text_format": Place}
    with door.client.responses.stream(**fields, extra_headers=door.script('{"town": "Oslo"}')) as stream:
        assert stream.get_final_response().output_parsed == Place(town="Oslo")
    assert "town" in door.work.grammar
    respond(door, "Cold.", tools=tools, input=fields["input"], reasoning={"effort": "none"})
    assert f"assistant\n{TWO_CALLS}<|im_end|>\n<|im_start|>tool\n3 °C" in door.prompt
    assert door.prompt.endswith("<think></think>")


@pytest.mark.parametrize("route", ["chat", "completions", "responses"])
def test_a_failure_is_a_status_before_the_first_token_and_an_event_after_it(door, route):
    def stream(*script):
        fields = {"model": NAME, "stream": True, "extra_headers": door.script(list(script))}
        if route == "chat":
            return door.client.chat.completions.create(messages=QUESTION, **fields)
        if route == "responses":
            return door.client.responses.create(input="Hi", **fields)
        return door.client.completions.create(prompt="Hi", **fields)

    failure = RequestError("MODEL_FAILED", "the logits aren't finite")
    with pytest.raises(openai.InternalServerError):
        stream(failure)
    received = []
    with pytest.raises(openai.APIError, match="aren't finite") as caught:
        received.extend(chunk.to_json() for chunk in stream(*door.ids("Q"), failure))
    assert caught.value.code == "model_failed" and any('"Q"' in chunk for chunk in received)


def test_a_list_of_prompts_gives_each_its_choices_in_order(door):
    fields = {"model": NAME, "prompt": ["the fox", "a loom", "sun"], "n": 2, "echo": True, "logprobs": 1}
    whole = door.client.completions.create(**fields, extra_headers=door.script("!", "?é"))
    texts = [prompt + end for prompt in fields["prompt"] for end in ("!", "?é")]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(texts))
    assert whole.usage.prompt_tokens == sum(len(door.ids(prompt)) for prompt in fields["prompt"])
    columns = whole.choices[1].logprobs
    assert columns.tokens[-4:] == ["?", "bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"]
    assert columns.text_offset[-4:] == [7, 8, 8, 9] and columns.token_logprobs[0] is None
    joined, offsets = [""] * 6, []
    for chunk in door.client.completions.create(**fields, stream=True, extra_headers=door.script("!", "?é")):
        (choice,) = chunk.choices
        joined[choice.index] += choice.text
        offsets += choice.logprobs.text_offset if choice.index == 1 else []
    assert (joined, offsets) == (texts, columns.text_offset)


@pytest.mark.parametrize(
    ("prompt", "count"), [("the", 1), ([5, 6], 1), (["a"] * 100, 100), ([[5], [6, 7]], 2)]
)
def test_a_prompt_is_text_or_ids_or_a_list_of_either(door, prompt, count):
    answer = door.client.completions.create(model=NAME, prompt=prompt, seed=3)
    assert [choice.index for choice in answer.choices] == list(range(count))
    assert answer.usage.completion_tokens == 16 * count


def test_tokenize_gives_what_would_run_and_detokenize_undoes_it(door):
    chat(door, "a", tools=TOOLS)
    found = door.http.post("/tokenize", json={"messages": QUESTION, "tools": TOOLS}).json()
    assert (found["tokens"], found["count"], found["max_model_len"]) == (
        door.work.prompt,
        len(door.work.prompt),
        1024,
    )
    assert door.http.post("/detokenize", json={"tokens": found["tokens"]}).json() == {"prompt": door.prompt}
    body = {"model": "pirate", "prompt": "the fox", "add_special_tokens": False, "return_token_strs": True}
    found = door.http.post("/tokenize", json=body).json()
    assert (found["tokens"], "".join(found["token_strs"])) == (door.ids("the fox"), "the fox")


def test_the_openapi_page_describes_each_body(door):
    import jsonschema

    page = door.http.get("/openapi.json").json()
    schema = page["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"][
        "schema"
    ]
    validator = jsonschema.Draft202012Validator(schema | {"components": page["components"]})
    assert validator.is_valid({"messages": QUESTION, "tools": TOOLS, "top_k": 3})
    assert not validator.is_valid({"messages": QUESTION, "top_k": "3"})
    for path, methods in page["paths"].items():
        (method,) = methods
        assert door.http.request(method, path.format(model=NAME)).status_code == (
            200 if method == "get" else 400
        )
