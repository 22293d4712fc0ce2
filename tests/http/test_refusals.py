"""Bad input gets a status and OpenAI's error body, naming the field as the caller wrote it."""

import copy
import http.client
import json
import random

import pytest

from tests.support.http_door import QUESTION, WEATHER, call_text
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
GOOD = {
    CHAT: {"messages": QUESTION, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    EMBEDDINGS: {"input": "Hi"},
    RERANK: {"query": "a", "documents": ["b", {"text": "c"}]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
LONG = "x " * 2000


def parts(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


def image(url):
    return parts({"type": "image_url", "image_url": {"url": url}})


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}]}


def function(**fields):
    return {"tools": [{"type": "function", "function": WEATHER | fields}]}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (CHAT, {"messages": None}, "messages", "is required"),
        (CHAT, {"messages": []}, "messages", "is empty"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role", "is required"),
        (CHAT, {"messages": [{"role": "", "content": "Hi"}]}, "messages[0].role", "must be one of"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": 5}]},
            "messages[0].content",
            "string or a valid list",
        ),
        (CHAT, {"messages": [{}] * 10_001}, "messages", "limit is 10000"),
        (CHAT, {"messages": [{"role": "user", "content": LONG}]}, "messages", "tokens"),
        (CHAT, parts({"type": "text", "text": 5}), "messages[0].content[0].text", "valid string"),
        (CHAT, parts({"type": "input_audio"}), "messages[0].content[0].type", "input_audio"),
        (
            CHAT,
            image("http://127.0.0.1/a.png"),
            "messages[0].content[0].image_url",
            "nothing is ever fetched",
        ),
        (CHAT, image("data:image/png;base64,é"), "messages[0].content[0].image_url", "valid base64"),
        (CHAT, called("{"), "messages[1].tool_calls[0].function.arguments", "valid JSON"),
        (CHAT, function(name="a b"), "tools[0].function.name", "letters"),
        (CHAT, function() | {"tool_choice": {"function": {"name": "x"}}}, "tool_choice", "among the tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tool_choice": "any"}, "tool_choice", "'required' or an object"),
        (CHAT, {"temperature": -1}, "temperature", "at least 0"),
        (CHAT, {"temperature": "1"}, "temperature", "valid number"),
        (CHAT, {"temperature": 1e300}, "temperature", "finite"),
        (CHAT, {"top_p": 1.5}, "top_p", "from 0 to 1"),
        (CHAT, {"n": 0}, "n", "greater than or equal to 1"),
        (CHAT, {"n": 257}, "n", "at most 256"),
        (CHAT, {"max_completion_tokens": 2**40}, "max_completion_tokens", "less than"),
        (CHAT, {"min_tokens": 3}, "min_tokens", "at most 2"),
        (CHAT, {"stop": ["a", ""]}, "stop[1]", "is empty"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        (CHAT, {"logit_bias": {"320": 1}}, "logit_bias", "vocabulary"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "at most 20"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "is required"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs", "no values"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs", "can't set"),
        (CHAT, {"reasoning_effort": "hard"}, "reasoning_effort", "'low'"),
        (CHAT, {"functions": [WEATHER]}, "functions", "use tools"),
        (CHAT, {"modalities": ["audio"]}, "modalities", "isn't supported"),
        (CHAT, {"typical_p": 0.5}, "typical_p", "isn't supported"),
        (COMPLETIONS, {"prompt": ""}, "prompt", "at least one token"),
        (COMPLETIONS, {"prompt": []}, "prompt", "is empty"),
        (COMPLETIONS, {"prompt": [[5], [6, -1]]}, "prompt[1][1]", "greater than"),
        (COMPLETIONS, {"prompt": ["a", LONG, "b"]}, "prompt[1]", "tokens"),
        (COMPLETIONS, {"prompt": [[5], [320]], "echo": True}, "prompt[1]", "vocabulary"),
        (COMPLETIONS, {"prompt": [5] * 1025, "echo": True, "logprobs": 1}, "prompt", "1025 tokens"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens", "unless echo"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "isn't supported"),
        (COMPLETIONS, {"suffix": "."}, "suffix", "isn't supported"),
        (RESPONSES, {"previous_response_id": "r"}, "previous_response_id", "no response is stored"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type", "no hosted tools"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type", "no response is stored"),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "output": ""}]},
            "input[0].call_id",
            "required",
        ),
        (
            RESPONSES,
            {"instructions": "a", "input": [*QUESTION, {"role": "", "content": ""}]},
            "input[1]",
            "one of",
        ),
        (RESPONSES, {"input": LONG}, "input", "tokens"),
        (EMBEDDINGS, {"input": ["a", LONG]}, "input[1]", "tokens"),
        (EMBEDDINGS, {"encoding_format": "hex"}, "encoding_format", "'base64'"),
        (EMBEDDINGS, {"model": "pirate"}, "model", "is an adapter"),
        (RERANK, {"documents": [{"title": "a"}]}, "documents[0].text", "is required"),
        ("/tokenize", {"messages": QUESTION}, "prompt", "not both"),
        ("/detokenize", {"tokens": [320]}, "tokens", "vocabulary"),
    ],
)
def test_a_bad_field_is_named_and_never_starts_a_stream(door, path, fields, param, words):
    for stream in ({}, {"stream": True}) if path in (CHAT, COMPLETIONS, RESPONSES) else ({},):
        error = error_of(door.http.post(path, json=GOOD[path] | fields | stream))
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert error["message"].startswith(param) and words in error["message"]
        assert (error["code"] == "context_length_exceeded") == words.endswith("tokens")


def test_what_the_model_cannot_do_is_refused(door):
    assert "can't rerank" in error_of(door.http.post(RERANK, json=GOOD[RERANK]))["message"]
    assert "image" in error_of(door.http.post(CHAT, json=image("data:image/png;base64,AAAA")))["message"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "valid JSON"),
        (b'{"prompt": "a"', "valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "utf-8"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "metadata": {"a": 1e999}}', "finite"),
        (b'{"metadata": ' + b"[" * 101 + b"]" * 101 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
        (b'{"prompt": [' + b"[]," * 1_000_000 + b"[]]}", "commas"),
        (b'{"tools": [' + b"{}," * 200_000 + b"{}]}", "braces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_plain_json_is_refused(door, content, words):
    assert words in error_of(door.http.post(COMPLETIONS, content=content))["message"]


def test_a_body_may_come_with_a_bom_or_in_chunks_or_an_offer_of_http2(door):
    body = json.dumps(GOOD[COMPLETIONS]).encode()
    upgrade = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    for content, headers in (b"\xef\xbb\xbf" + body, {}), (iter([body[:5], body[5:]]), {}), (body, upgrade):
        assert door.http.post(COMPLETIONS, content=content, headers=headers).json()["choices"]


def answer_on(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.loads(response.read())["error"]


def test_a_body_that_is_too_large_is_refused_declared_or_not(door):
    assert answer_on(door.send_raw(CHAT, {}, {"content-length": 1 << 40}))[0] == 413
    chunks = (b" " * (1 << 20) for _ in range((MAX_MESSAGE_BYTES >> 20) + 8))
    response = door.http.post(CHAT, content=chunks, headers={"connection": "close"})
    assert str(MAX_MESSAGE_BYTES) in error_of(response, 413)["message"]


def test_faults_of_the_http_request_get_the_same_body(door):
    assert error_of(door.http.get("/v1/files"), 404)["code"] == "not_found"
    assert error_of(door.http.get(CHAT), 405)["code"] == "method_not_allowed"
    assert error_of(door.http.post(CHAT, content=b"x", headers={"content-encoding": "gzip"}), 415)
    assert answer_on(door.send_raw(CHAT, {}, {"content-length": "many"}))[0] == 400


def test_an_executors_refusal_is_a_status_too(door):
    full = door.http.post(
        CHAT, json=GOOD[CHAT] | {"stream": True}, headers=door.script([RequestError("OVERLOADED", "")])
    )
    assert (error_of(full, 429)["type"], full.headers["retry-after"]) == ("rate_limit_error", "1")
    failure = RequestError("BAD_CONSTRAINT", "constraint can't be used", field="constraint")
    body = GOOD[RESPONSES] | {"stream": True, "text": {"format": {"type": "json_schema", "schema": {}}}}
    error = error_of(door.http.post(RESPONSES, json=body, headers=door.script([failure])))
    assert error["message"] == "text.format.schema can't be used"


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_value_in_any_field_fails_the_frontend(door):
    sampling = {"temperature": 1, "top_k": 1, "seed": 1, "logit_bias": {"5": 1}, "stop": ["a"], "priority": 0}
    sampling |= {"stream": False, "cache_salt": "", "stop_token_ids": [5], "model": "pirate"}
    form = {"type": "json_schema", "schema": {"type": "object"}}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": call_text("a")}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
    ]
    tools = {
        "tools": [{"type": "function", **WEATHER}],
        "tool_choice": {"type": "function", "name": "weather"},
    }
    full = {
        CHAT: sampling
        | called("{}")
        | function()
        | {"response_format": form | {"json_schema": form}, "n": 1},
        COMPLETIONS: sampling
        | {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "structured_outputs": {"regex": "a"}},
        RESPONSES: sampling | tools | {"input": items, "text": {"format": form}, "metadata": {"a": "b"}},
        EMBEDDINGS: {"input": ["a"], "dimensions": 2},
    }
    odd = [None, True, -1, 0, 2**64, 10**400, 0.5, 1e300, "", "\x00é\\1", [], [None], [[]], {}, {"type": {}}]
    chance = random.Random(0)
    for path in list(full) * 100:
        body = json.loads(json.dumps(GOOD[path] | full[path]))
        holder, key = chance.choice(list(places(body)))
        holder[key] = copy.deepcopy(chance.choice(odd))
        if body.get("max_tokens", 0) is not None and body.get("max_output_tokens", 0) is not None:
            assert door.http.post(path, json=body).status_code in (200, 400, 404), body
