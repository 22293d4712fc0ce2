import datetime
import itertools
import json
import random
import re

import psutil
import pydantic
import pytest

from tests.support import text_models as tm
from tokenloom_common import executor_pb2
from tokenloom_executor.constraints.grammars import Grammars, grammars_for


def outputs(text, constraint, count=30):
    chance = random.Random(0)
    return {text.decode(tm.wander(constraint.fork(), [2], chance), True) for _ in range(count)}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]+é?"}, r"[0-9]{2}/[a-c]+é?"),
        ({"lark": '\ufeffstart: pair\r\npair: "(" pair ")" | "x" // the end'}, r"\(*x\)*"),
        (
            {"gbnf": 'root ::= item ("," item){0,2}\r\nitem ::= [a-b] | "the"'},
            r"([ab]|the)(,([ab]|the)){0,2}",
        ),
        ({"json_schema": '{"const": {"a": [1, 2]}}'}, r'\{"a": ?\[1, ?2\]\}'),
    ],
    ids=["regex", "lark", "gbnf", "bounded whitespace"],
)
def test_whatever_is_written_under_the_masks_fits(text, constrain, constraint, pattern):
    written = outputs(text, constrain(**constraint))
    assert len(written) > 2
    assert all(re.fullmatch(pattern, output) for output in written), written


def test_every_one_of_value_can_come_even_if_it_starts_another(text, constrain):
    values = ["", "the", "the fox", '"\\\n\x7f😀', "<|im_end|>"]
    assert outputs(text, constrain(one_of={"values": values}), 100) == set(values)


@pytest.mark.parametrize(
    ("gbnf", "expected"),
    [
        (
            r'root ::= "\u00e9ab" [\u0041-\u0042] "\U0001F600\u0022\\u0041"',
            {f'éab{c}😀"\\u0041' for c in "AB"},
        ),
        ('root ::= start a-b a_b{2} # start\nstart ::= "start"\na-b ::= [1]\na_b ::= "#"', {"start1##"}),
    ],
    ids=["escapes", "names"],
)
def test_gbnf_means_what_it_does_in_llama_cpp(text, constrain, gbnf, expected):
    assert outputs(text, constrain(gbnf=gbnf)) == expected


def test_an_exclusive_bound_keeps_out_itself_and_no_more(text, constrain):
    bounds = [-5, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 5]
    numbers = [*map(str, bounds), "0.0", "1.0", "0.001", "0.9", "-0.9", "1.1", "-1.1", "4.9", "-4.9", "2"]
    for low, high in itertools.combinations(bounds, 2):
        schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
        start = constrain(json_schema=json.dumps(schema))
        written = {float(number) for number in numbers if tm.can_write(text, start, number)}
        assert written == {float(number) for number in numbers if low < float(number) < high}, schema
    start = constrain(
        json_schema='{"type": "number", "minimum": 0, "exclusiveMinimum": true, "maximum": 0.5}'
    )
    assert tm.can_write(text, start, "0.5") and not tm.can_write(text, start, "0")


DAYS = [
    f"{year:04}-{day}"
    for year in (0, 1, 4, 1900, 1996, 2000, 2023, 2024)
    for day in ("01-31", "02-09", "02-28", "02-29", "02-30", "10-01", "12-31")
]
TIMES = ["00:00:00Z", "23:59:59.5+01:00", "10:10:60Z"]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (datetime.date, DAYS),
        (datetime.time, TIMES),
        (datetime.datetime, [f"{day}T{time}" for day in DAYS for time in TIMES]),
    ],
    ids=["date", "time", "date-time"],
)
def test_only_dates_and_times_that_exist_can_be_written(text, constrain, kind, values):
    start = constrain(json_schema=json.dumps(pydantic.TypeAdapter(kind).json_schema()))
    for value in values:
        try:
            exists = kind.fromisoformat(value) is not None
        except ValueError:
            exists = False
        assert tm.can_write(text, start, f'"{value}"') == exists, value


def test_fixed_text_may_be_written_in_any_tokens(text, constrain):
    expected = [i for i, piece in enumerate(text.pieces) if b" the fox".startswith(piece)]
    assert tm.allowed_ids(constrain(regex=" the fox")) == expected and len(expected) > 1


def test_special_tokens_come_only_where_a_grammar_names_them(text, constrain):
    assert {0, 1}.isdisjoint(tm.allowed_ids(constrain(regex="(?s).*")))
    assert tm.allowed_ids(constrain(lark="start: <[1]>")) == [1]


def test_ending_ids_are_masked_until_the_constraint_can_end(text, constrain):
    quote, a, b = tm.byte_ids(text, b'"ab')
    constraint = constrain(ending_ids=[2, a, 5000], json_schema='{"type": "string"}')
    constraint.advance(quote)
    assert constraint.allows(b) and not any(map(constraint.allows, [2, a, 5000])) and not constraint.complete
    constraint.advance(quote)
    assert tm.allowed_ids(constraint) == [2, a] and constraint.complete


def test_a_constraint_that_may_end_but_need_not_is_not_complete(text, constrain):
    constraint = constrain(regex="a*")
    assert constraint.allows(2) and not constraint.complete
    assert constrain(ending_ids=[], regex="").complete


def test_forks_go_their_own_ways_and_roll_back(text, constrain):
    a, b = tm.byte_ids(text, b"ab")
    first = constrain(regex="ab")
    second = first.fork()
    first.advance(a)
    first.advance(b)
    assert first.complete and tm.allowed_ids(second) == [a]
    first.rollback(1)
    assert not first.complete and tm.allowed_ids(first) == [b]


def test_a_token_that_does_not_fit_fails_the_next_mask(text, constrain):
    constraint = constrain(regex="a*")
    constraint.advance(*tm.byte_ids(text, b"b"))
    assert not constraint.complete
    tm.refusal("BAD_CONSTRAINT", constraint.allowed)


LINKS = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(20_000)} | {"d20000": {}}
BAD = {
    "broken pattern": ({"json_schema": '{"type": "string", "pattern": "(a"}'}, "unclosed group"),
    "bare string": ({"json_schema": '{"properties": {"a": "string"}}'}, "schema must be an object"),
    "not JSON": ({"json_schema": "{"}, "isn't valid JSON"),
    "empty": ({"json_schema": ""}, "isn't valid JSON"),
    "false": ({"json_schema": "false"}, "some value fits"),
    "contradiction": ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "minimum"),
    "unsupported": ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
    "inexact": ({"json_schema": '{"items": {"enum": [9007199254740993]}}'}, "2^53"),
    "keys may repeat": (
        {"json_schema": '{"properties": {"default": {"minProperties": 2}}}'},
        "minProperties",
    ),
    "lenient": ({"json_schema": '{"x-guidance": {"lenient": true}}'}, "x-guidance"),
    "other file": ({"json_schema": '{"$ref": "other.json"}'}, "other.json"),
    "lookahead": ({"regex": "a(?=b)"}, "look-around"),
    "last backslash": ({"regex": "a\\"}, "backslash"),
    "matches nothing": ({"regex": r"[^\s\S]"}, "no text fits"),
    "rule option": ({"lark": "start: a\na[capture, temperature=0.1]: /a+/"}, "option temperature"),
    "unknown rule": ({"lark": "start: other"}, "other"),
    "broken GBNF": ({"gbnf": 'root ::= "a'}, "isn't valid GBNF"),
    "no values": ({"one_of": {}}, "no values"),
    "too long": ({"regex": "a" * 1_000_001}, "limit is 1000000"),
    "overflows the stack": (
        {"json_schema": json.dumps({"$ref": "#/$defs/d0", "$defs": LINKS})},
        "too deeply",
    ),
    "takes minutes": ({"regex": "a?" * 100_000}, "too long"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_constraint_is_refused_and_the_next_one_compiles(text, constrain, name):
    constraint, cause = BAD[name]
    assert cause in tm.refusal("BAD_CONSTRAINT", constrain, **constraint)
    assert outputs(text, constrain(one_of={"values": [name]}), 1) == {name}


def test_a_costly_grammar_holds_up_no_other_however_often_it_is_sent(text, grammars, constrain):
    constrain(regex="cached")
    grammar = tm.prepare(text, constraint={"regex": "b?" * 100_000}).grammar
    slow = [grammars.compile(executor_pb2.Generation(grammar=grammar)) for _ in range(20)]
    constrain(regex="cached")
    constrain(regex="new")
    assert not any(future.done() for future in slow)
    assert {future.exception().reason for future in slow} == {"BAD_CONSTRAINT"}


def test_links_with_the_same_tokens_share_their_grammars(text, grammars):
    assert grammars_for(tm.hello_of(text)) is grammars
    assert grammars_for(tm.hello_of(tm.smol())) is not grammars


def test_a_trial_process_that_was_killed_is_replaced(text):
    others = set(psutil.Process().children())
    grammars = Grammars(tm.hello_of(text))
    tm.compile_task(grammars, tm.prepare(text, constraint={"regex": "a"}), [])
    [trial] = set(psutil.Process().children()) - others
    trial.kill()
    trial.wait()
    constraint = tm.compile_task(grammars, tm.prepare(text, constraint={"regex": "b"}), [])
    assert tm.allowed_ids(constraint) == tm.byte_ids(text, b"b")
