"""What the executor's masks let through, the frontend's parsers read as it was meant."""

import json
import random
import re

import jsonschema
import pytest

from tests.support import schemas
from tests.support import text_models as tm
from tests.support.tiny_models import CHAT_TEMPLATE
from tokenloom_executor.constraints.grammars import grammars_for

THINK = ["<think>", "</think>"]
CALL = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
# Tokens that run over the ends of tags.
STRADDLING = [">\n", ">a", "\n\n", "\n\n\n", "\na", ".</", "think"]
KINDS = {
    "spelled": {"added": STRADDLING},
    "added": {"added": THINK + CALL},
    "special": {"special": THINK + CALL},
}
SCHEMAS = {
    "get": {
        "properties": {"n": {"$ref": "#/$defs/n"}},
        "required": ["n"],
        "additionalProperties": {"type": ["string", "array"], "items": {"type": "boolean"}},
        "$defs": {"n": {"enum": [1, "}"]}},
    },
    "get_all": {"type": "object", "properties": {"s": {"type": "string"}}, "additionalProperties": False},
    "ping": {"type": "object", "properties": {}},
}
TOOLS = [{"name": name, "parameters_json": json.dumps(schema)} for name, schema in SCHEMAS.items()]


def set_up(folder, kind, clue=""):
    template = CHAT_TEMPLATE + f"{{# {clue} #}}{{% if opens %}}<think>{{% endif %}}"
    text = tm.load(tm.write_byte_level(folder, template, **KINDS[kind]))
    return text, grammars_for(tm.hello_of(text))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("pattern", ["\n?[<a]b?", "\na"], ids=["may start as a tag", "starts with a newline"])
def test_the_grammar_starts_where_the_answer_does(tmp_path, kind, opens, pattern):
    text, grammars = set_up(tmp_path, kind)
    task = tm.prepare(
        text, {"template_args_json": json.dumps({"opens": opens})}, constraint={"regex": pattern}
    )
    start, chance = tm.compile_task(grammars, task, [2]), random.Random(0)
    phrases = [tm.encode(text, phrase) for phrase in (*THINK, "</think>a", ".</think>\n", "\n\n\n", "\na")]
    thoughts = 0
    for _ in range(60):
        constraint, ids, masks, wish = start.fork(), [], [], []
        while not constraint.complete:
            masks.append(allowed := tm.allowed_ids(constraint))
            wish = wish or list(chance.choice([*phrases, [chance.choice(allowed)]]))
            if not constraint.allows(token_id := wish.pop(0)):
                token_id, wish = chance.choice(allowed), []
            if token_id == 2:
                break
            constraint.advance(token_id)
            ids.append(token_id)
        choice = tm.join(tm.stream(task, ids))
        assert re.fullmatch(pattern, choice.text), (text.decode(ids, True), choice)
        thoughts += bool(choice.reasoning)

        kept = chance.choice([min(1, len(ids) - 1), chance.randrange(len(ids))])
        constraint.rollback(len(ids) - kept)
        assert tm.allowed_ids(constraint) == masks[kept]
    assert thoughts > 2


def test_a_special_token_cannot_hide_inside_the_closing_tag(tmp_path):
    text, grammars = set_up(tmp_path, "spelled")
    task = tm.prepare(text, {"template_args_json": '{"opens": true}'}, constraint={"regex": "a"})
    constraint = tm.compile_task(grammars, task, [2])
    assert constraint.allows(1)
    constraint.advance(*tm.byte_ids(text, b"<"))
    assert not constraint.allows(1)


def test_reasoning_is_free_but_cannot_end_the_choice(tmp_path):
    text, grammars = set_up(tmp_path, "added")
    task = tm.prepare(text, {"template_args_json": '{"opens": true}'}, constraint={"regex": "a?"})
    assert tm.compile_task(grammars, task, []).allowed() is None
    assert set(range(len(text.pieces))) - set(tm.allowed_ids(tm.compile_task(grammars, task, [2]))) == {2}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clue", ["", 'ipython "parameters": ', "[TOOL_CALLS]", "[TOOL_CALLS] [ARGS]"])
@pytest.mark.parametrize(
    "choice", [{"tool_mode": "TOOL_MODE_REQUIRED"}, {"tool_name": "get"}], ids=["any", "named"]
)
def test_a_forced_call_always_fits_its_tool(tmp_path, kind, clue, choice):
    text, grammars = set_up(tmp_path, kind, clue)
    task = tm.prepare(text, {"tools": TOOLS, "template_args_json": '{"enable_thinking": false}', **choice})
    start, chance, answers = tm.compile_task(grammars, task, [2]), random.Random(0), []
    for _ in range(20):
        answer = tm.join(tm.stream(task, tm.wander(start.fork(), [2], chance, tm.byte_ids(text, b'"}]'))))
        assert (answer.finish_reason, answer.text) == (tm.TOOL_CALLS, ""), answer
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call.arguments_json), SCHEMAS[call.name])
            assert call.name != "ping" or call.arguments_json == "{}"
        answers.append([call.name for call in answer.tool_calls])
    if "tool_name" in choice:
        assert answers == [["get"]] * 20
    else:
        assert {name for names in answers for name in names} == set(SCHEMAS) and max(map(len, answers)) > 1


def test_whatever_the_masks_let_through_fits_the_schema(text, constrain):
    chance, closers = random.Random(0), tm.byte_ids(text, b'"}]')
    for schema in schemas.SCHEMAS:
        start = constrain(json_schema=json.dumps(schema))
        for _ in range(5):
            answer = text.decode(tm.wander(start.fork(), [2], chance, closers), keep_special=True)
            schemas.check(answer, schema)


def test_a_forced_call_cannot_have_a_constraint_too(text):
    chat = {"tools": TOOLS, "tool_name": "get"}
    assert "constraint" in tm.refusal("BAD_FIELD", tm.prepare, text, chat, constraint={"regex": "a"})


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_that_is_rolled_back_leaves_no_trace(tmp_path, kind):
    text, grammars = set_up(tmp_path, kind)
    chat = {
        "tools": TOOLS,
        "tool_mode": "TOOL_MODE_REQUIRED",
        "template_args_json": '{"enable_thinking": false}',
    }
    start, chance = tm.compile_task(grammars, tm.prepare(text, chat), [2]), random.Random(0)
    for _ in range(5):
        plain, drafting = start.fork(), start.fork()
        for token_id in tm.wander(start.fork(), [2], chance, tm.byte_ids(text, b'"}]')):
            drafting.rollback(advance_at_random(drafting, chance, 4))
            assert tm.allowed_ids(drafting) == tm.allowed_ids(plain)
            plain.advance(token_id)
            drafting.advance(token_id)


def advance_at_random(constraint, chance, count):
    for _ in range(count):
        constraint.advance(
            chance.choice([token_id for token_id in tm.allowed_ids(constraint) if token_id != 2])
        )
    return count
