"""Calls under a grammar, in each kind of format: what the masks let through is parsed, and fits."""

import functools
import json
import random

import jsonschema
import pytest

from tests.support import call_templates as ct
from tests.support import schemas
from tests.support import text_models as tm
from tokenloom_common.failures import RequestError
from tokenloom_executor.constraints.grammars import grammars_for

SHORT = {"type": "string", "maxLength": 5}
SCHEMAS = {
    "get": {
        "properties": {
            "port": {"type": "string", "pattern": "^[0-9]{2,4}$"},
            "note": {"anyOf": [SHORT, {"type": "null"}]},
            "day": {"type": "string", "format": "date"},
            "size": {"type": ["integer", "string"], "minimum": 10, "maximum": 20, "maxLength": 2},
            "flag": {"type": "boolean"},
            "nodes": schemas.array({"$ref": "#/$defs/node"}, maxItems=2),
        },
        "required": ["port"],
        "additionalProperties": False,
        "$defs": {"node": schemas.record(kind={"enum": ["a", "}", 1]}, text=SHORT)},
    },
    "get_all": {},
}
ARGUMENTS = {"port": "8001", "note": "a b", "flag": True, "nodes": [{"kind": "a", "text": "é"}]}
QUIET = {"template_args_json": '{"enable_thinking": false}'}


@pytest.fixture(scope="module")
def set_up(tmp_path_factory):
    kept = []

    @functools.cache
    def load(call, kind, **parts):
        text = ct.load(tmp_path_factory.mktemp("calls"), call, kind, **parts)
        kept.append(grammars := grammars_for(tm.hello_of(text)))
        return text, grammars

    def set_up(call, kind, chat, parts=None, **request):
        text, grammars = load(call, kind, **parts or {})
        task = tm.prepare(text, {"tools": ct.tools_of(SCHEMAS)} | chat, **request)
        return text, task, tm.compile_task(grammars, task, [2])

    return set_up


def walks(text, task, start, count):
    chance, liked = random.Random(0), tm.byte_ids(text, b'"}]')
    return [tm.join(tm.stream(task, tm.wander(start.fork(), [2], chance, liked))) for _ in range(count)]


def check_calls(choice):
    assert choice.finish_reason == tm.TOOL_CALLS, choice
    for name, arguments in ct.calls_of(choice):
        schemas.check(json.dumps(arguments), SCHEMAS[name])
        assert name == "get" or arguments == {}


@pytest.mark.parametrize("kind", ct.KINDS)
@pytest.mark.parametrize("call", ct.CALLS)
def test_a_required_call_is_in_the_models_own_format_and_fits(set_up, call, kind):
    text, task, start = set_up(call, kind, QUIET | {"tool_mode": "TOOL_MODE_REQUIRED"})
    choices = walks(text, task, start, 8)
    for choice in choices:
        check_calls(choice)
        assert not choice.text and (call != "bare json" or len(choice.tool_calls) == 1)
    arguments = ARGUMENTS if call != "python" else ARGUMENTS | {"nodes": []}
    assert tm.can_write(text, start, ct.written(ct.template(call), [("get", arguments)]))


@pytest.mark.parametrize("kind", ct.KINDS)
@pytest.mark.parametrize("call", ct.CALLS)
def test_a_strict_tool_binds_its_calls_and_leaves_the_rest_free(set_up, call, kind):
    tools = [*ct.tools_of(SCHEMAS, strict=True), {"name": "loose"}]
    text, _, start = set_up(call, kind, {"tools": tools})

    def can_write(calls, **message):
        return tm.can_write(text, start, ct.written(ct.template(call), calls, **message))

    content = "" if call == "bare json" else "1 < 2 [so] {yes}."
    assert not can_write([], content="\n")
    assert can_write([], content='{"a": "<b>"} is all.', reasoning_content="Hm.")
    assert can_write([("get", {"port": "80"})], content=content) and can_write([("loose", {"port": "x"})])
    assert not can_write([("get", {"port": "x"})], content=content) and not can_write([("get", {})])


@pytest.mark.parametrize("call", ["json in tags", "bare json", "tagged"])
def test_with_auto_the_model_may_call_or_give_an_answer_that_fits(set_up, call):
    answer = schemas.record(name=SHORT)
    request = {"constraint": {"json_schema": json.dumps(answer)}}
    text, task, start = set_up(call, "added", QUIET | {"tool_mode": "TOOL_MODE_AUTO"}, **request)
    choices = walks(text, task, start, 20)
    for choice in choices:
        if choice.tool_calls:
            check_calls(choice)
        else:
            jsonschema.validate(json.loads(choice.text), answer)
    own_call = ct.written(ct.template(call), [("get", {"port": "80"})])
    assert tm.can_write(text, start, own_call) and tm.can_write(text, start, '{"name": "Ada"}')
    assert not tm.can_write(text, set_up(call, "added", QUIET, **request)[2], own_call)


def test_parallel_calls_can_be_turned_off(set_up):
    chat = QUIET | {"tool_mode": "TOOL_MODE_REQUIRED", "parallel_tool_calls": False}
    text, _, start = set_up("tagged", "added", chat)
    one = ct.written(ct.template("tagged"), [("get_all", {})])
    assert tm.can_write(text, start, one) and not tm.can_write(text, start, one * 2)


@pytest.mark.parametrize("schema", [{"type": "object"}, {"title": "Ping", "properties": {}, "required": []}])
def test_a_tool_with_no_parameters_gets_no_invented_key(set_up, schema):
    chat = QUIET | {"tools": ct.tools_of({"ping": schema}), "tool_name": "ping"}
    choices = walks(*set_up("json in tags", "added", chat), 5)
    assert [choice.tool_calls[0].arguments_json for choice in choices] == ["{}"] * 5


def test_what_a_format_cannot_enforce_is_refused_by_its_tool(set_up):
    chat = {"tools": ct.tools_of({"a": {}, "b": {"patternProperties": {"x": {}}}}, strict=True)}
    message = tm.refusal("BAD_CONSTRAINT", set_up, "tagged", "added", chat)
    assert message.startswith("prompt.chat.tools[1].parameters_json") and "#/patternProperties" in message


def test_a_constrained_answer_starts_with_the_formats_own_marker(set_up):
    parts = {"answers": "<|args|>reply<|q|>{{ m.content }}"}
    text, task, start = set_up("named", "special", QUIET | {"tools": []}, parts, constraint={"regex": "a"})
    ids = tm.wander(start, [2], random.Random(0))
    assert (text.decode(ids, True), tm.join(tm.stream(task, ids)).text) == ("<|args|>reply<|q|>a", "a")


@pytest.mark.parametrize("kind", ct.KINDS)
@pytest.mark.parametrize("limit", [0, 3])
@pytest.mark.parametrize("constraint", [{}, {"regex": "a"}], ids=["free", "constrained"])
def test_reasoning_is_closed_at_its_limit(set_up, kind, limit, constraint):
    request = {"constraint": constraint, "stopping": {"max_reasoning_tokens": limit}}
    text, task, constraint = set_up("named", kind, {"tools": []}, **request)
    assembler, [a] = task.assembler(), tm.byte_ids(text, b"a")
    ids = [*task.reasoning.start_ids, *[a] * limit, *task.reasoning.end_ids, a]
    for at, token_id in enumerate(ids):
        assert constraint.allows(token_id)
        if len(task.reasoning.start_ids) + limit <= at < len(ids) - 1:
            assert tm.allowed_ids(constraint) == [token_id]
        constraint.advance(a)
        constraint.rollback(1)
        constraint.advance(token_id)
        assembler.push(token_id)
    choice = tm.join(tm.stream(task, ids))
    assert (choice.reasoning, choice.text, assembler.reasoning_tokens) == ("a" * limit, "a", limit)


def test_a_limit_on_reasoning_costs_nothing_where_there_is_none(text):
    assert tm.prepare(text, stopping={"max_reasoning_tokens": 0}).reasoning is None


KEYWORDS = """type enum const $ref $id allOf anyOf oneOf not if then properties patternProperties required
items additionalProperties prefixItems propertyNames dependencies uniqueItems minItems maxLength minProperties
minimum exclusiveMaximum pattern format discriminator unevaluatedProperties"""
LEAVES = [
    None,
    True,
    False,
    -1,
    2,
    1.5,
    "a",
    "#",
    "#/properties/a",
    "string",
    "array",
    "(?=a",
    "date",
    {},
    [],
]


def random_json(chance, depth):
    if not depth or chance.random() < 0.3:
        return chance.choice(LEAVES)
    if chance.random() < 0.25:
        return [random_json(chance, depth - 1) for _ in range(2)]
    return {key: random_json(chance, depth - 1) for key in chance.sample([*KEYWORDS.split(), "a"], 2)}


@pytest.mark.parametrize("call", ["tagged", "bare keys"])
def test_a_malformed_schema_raises_nothing_but_a_refusal(set_up, call):
    text, chance, refused = set_up(call, "added", QUIET | {"tool_name": "get"})[0], random.Random(0), 0
    ids = tm.encode(text, ct.written(ct.template(call), [("f", {"a": "1"})]))
    for _ in range(500):
        inner = random_json(chance, 3)
        chat = {
            "tools": ct.tools_of({"f": chance.choice([{"properties": {"a": inner}}, {"allOf": [inner]}])})
        }
        assert tm.stream(tm.prepare(text, chat), ids, every=100)[-1].finish_reason == tm.TOOL_CALLS
        try:
            tm.prepare(text, chat | {"tool_name": "f"})
        except RequestError as error:
            refused += error.reason == "BAD_CONSTRAINT"
    assert 50 < refused < 450


def test_the_schemas_of_all_tools_share_one_time_limit(set_up, monkeypatch):
    monkeypatch.setattr("tokenloom_frontend.text.grammars.turns.MAX_CONVERSION_SECONDS", -1)
    message = tm.refusal("BAD_CONSTRAINT", set_up, "tagged", "added", {"tool_mode": "TOOL_MODE_REQUIRED"})
    assert "together are too costly" in message
