"""Formats are found from templates, and what a template writes is parsed back."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from tests.support import call_templates as ct
from tests.support import text_models as tm
from tests.support.tiny_models import CHAT_TEMPLATE
from tokenloom.v1 import inference_pb2

SCHEMA = {
    "properties": {
        "port": {"type": "string"},
        "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "tree": {"type": "object"},
    },
    "$defs": {"text": {"type": "string"}},
}
CHAT = {"tools": ct.tools_of({"get": SCHEMA, "get_all": {}})}
ARGUMENTS = {
    "port": "8001",
    "note": ' 12 <b> "é"\n',
    "count": 8001,
    "flag": True,
    "tree": {"a": [1.5, None, "}"]},
}
BOTH = [("get", ARGUMENTS), ("get_all", {})]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.cache(
        lambda call, kind="special", **parts: ct.load(tmp_path_factory.mktemp("f"), call, kind, **parts)
    )


def run(text, output, reason=tm.STOP, every=1, **chat):
    ids = tm.encode(text, output) if isinstance(output, str) else output
    return tm.join(tm.stream(tm.prepare(text, CHAT | chat), ids, reason, every))


@pytest.mark.parametrize("kind", ct.KINDS)
@pytest.mark.parametrize("call", ct.CALLS)
def test_a_models_own_turn_parses_back_and_can_be_sent_back(load, call, kind):
    text, calls = load(call, kind), BOTH[:1] if call == "bare json" else BOTH
    content = "" if call == "bare json" else "On it."
    output = ct.written(ct.template(call), calls, reasoning_content="Hm [1].", content=content)
    choice = run(text, output)
    assert (choice.reasoning, choice.text, ct.calls_of(choice)) == ("Hm [1].", content, calls)
    assert choice.finish_reason == tm.TOOL_CALLS and run(text, output, every=10_000) == choice
    assert text.capabilities == [inference_pb2.CAPABILITY_NATIVE_TOOLS, inference_pb2.CAPABILITY_REASONING]
    turn = {
        "role": "assistant",
        "content": content,
        "reasoning": choice.reasoning,
        "tool_calls": choice.tool_calls,
    }
    assert output in tm.encode_chat(text, [*tm.QUESTION, turn], **CHAT).rendered


@pytest.mark.parametrize("call", ct.CALLS)
def test_a_call_that_is_cut_off_is_text_before_its_name_and_unfinished_after(load, call):
    text = load(call, "spelled")
    output = ct.written(ct.template(call), BOTH[:1])
    whole = run(text, output).tool_calls[0].arguments_json
    task, ids = tm.prepare(text, CHAT), tm.byte_ids(text, output.encode())
    for end in range(len(ids)):
        choice = tm.join(tm.stream(task, ids[:end], every=50))
        if not choice.tool_calls:
            assert choice.text == output[:end] and end < output.index("port")
        elif choice.finish_reason == tm.TOOL_CALLS:
            assert (ct.calls_of(choice), choice.text) == (BOTH[:1], "")
        else:
            assert whole.startswith(choice.tool_calls[0].arguments_json[:-12])


@pytest.mark.parametrize("call", ct.CALLS)
@settings(max_examples=10)
@given(data=st.data())
def test_a_choice_that_ends_with_calls_holds_only_calls_that_can_be_sent_back(load, call, data):
    text, output = load(call, "spelled"), ct.written(ct.template(call), BOTH[:1])
    at = data.draw(st.integers(0, len(output)))
    junk = data.draw(st.sampled_from(["", '"', ",", "\\", "}", "NaN", "1e999", "\\ud800", "[" * 200, "<"]))
    output = output[:at] + junk + output[at + data.draw(st.integers(0, 3)) :]
    choice = run(text, output)
    assert run(text, tm.byte_ids(text, output.encode())) == choice
    if choice.finish_reason == tm.TOOL_CALLS:
        assert tm.encode_chat(
            text, [*tm.QUESTION, {"role": "assistant", "tool_calls": choice.tool_calls}], **CHAT
        ).ids


@pytest.mark.parametrize("call", ct.CALLS)
def test_a_long_argument_streams_as_it_comes(load, call):
    text, value = load(call), "the quick <fox> \n" * 100
    ids = tm.encode(text, ct.written(ct.template(call), [("get", {"note": value})]))
    deltas = tm.stream(tm.prepare(text, CHAT), ids)
    assert max(len(call.arguments_json) for delta in deltas for call in delta.tool_calls) < 30
    assert ct.calls_of(tm.join(deltas)) == [("get", {"note": value})]


def test_a_tagged_value_may_spell_its_own_closing_tag(load):
    calls = [("get", {"port": "a\n</arg>\nb", "count": "many"})]
    assert ct.calls_of(run(load("tagged"), ct.written(ct.template("tagged"), calls))) == calls


def test_pythons_escapes_and_tuples_become_json(load):
    choice = run(load("python"), r"""<|call|>[get(port='it\'s \x41\d "', tree={'a': (1, None)})]<|done|>""")
    assert ct.calls_of(choice) == [("get", {"port": "it's A\\d \"", "tree": {"a": [1, None]}})]


@pytest.mark.parametrize("kind", ["added", "special"])
def test_text_that_only_spells_a_marker_stays_text(load, kind):
    text = load("json in tags", kind)
    output = ct.written(ct.template("json in tags"), BOTH[1:], reasoning_content="Hm.")
    choice = run(text, tm.byte_ids(text, output.encode()))
    assert (choice.text, choice.reasoning, choice.finish_reason) == (output, "", tm.STOP)


@pytest.mark.parametrize(("call", "chat"), [("bare json", {}), ("tagged", {"parallel_tool_calls": False})])
def test_only_one_call_comes_where_only_one_can_be_taken(load, call, chat):
    output = "; " * (call == "bare json")
    output = output.join(ct.written(ct.template(call), [each]) for each in BOTH)
    choice = run(load(call), output, tm.LENGTH, **chat)
    assert (ct.calls_of(choice), choice.text, choice.finish_reason) == (BOTH[:1], "", tm.TOOL_CALLS)


@pytest.mark.parametrize("kind", ct.KINDS)
def test_calls_that_end_unclosed_reasoning_are_returned(load, kind):
    text, calls = load("tagged", kind), ct.written(ct.template("tagged"), BOTH)
    choice = run(text, f"[THINK]1 < 2, so{calls}\n")
    assert (choice.reasoning, ct.calls_of(choice), choice.finish_reason) == ("1 < 2, so", BOTH, tm.TOOL_CALLS)
    for rest, reason in (("or not", tm.STOP), ("[/THINK]", tm.STOP), ("", tm.LENGTH)):
        choice = run(text, f"[THINK]{calls}{rest}", reason)
        assert not choice.tool_calls and "8001" in choice.reasoning and choice.finish_reason == reason


def test_markers_around_the_answer_are_no_part_of_it(load):
    text = load("named", answers="<|args|>reply<|q|>{{ m.content }}<|args|>over")
    assert run(text, "[THINK]Hm.[/THINK]<|args|>reply<|q|>Yes.<|args|>over", tools=[]).text == "Yes."


def test_the_token_that_ends_a_turn_of_calls_ends_the_choice(load):
    text = load("json in tags", end="<|done|>")
    assert tm.prepare(text, CHAT).turn_end_ids == {*tm.encode(text, "<|done|>")}
    assert not tm.prepare(text, prompt={"text": "Hi"}).turn_end_ids


def test_the_requests_own_arguments_can_change_the_format(load):
    text = load("{% if xml %}" + ct.CALLS["typed"] + "{% else %}" + ct.CALLS["named"] + "{% endif %}")
    for call, arguments in (("typed", '{"xml": true}'), ("named", "")):
        assert (
            ct.calls_of(run(text, ct.written(ct.template(call), BOTH), template_args_json=arguments)) == BOTH
        )


def test_channels_are_told_apart(tmp_path):
    tokens = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|call|>", "<|constrain|>"]
    source = "{# <|channel|>analysis <|channel|>final <|call|> #}"
    source += "{{ messages[0].content }}<|end|><|start|>assistant"
    text = tm.load(tm.write_byte_level(tmp_path, source, special=tokens))

    def turn(*messages):
        return run(text, "<|end|><|start|>assistant".join(messages))

    thought, remark = "<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>Wait."
    choice = turn(thought, thought, "<|channel|>final <|constrain|>json<|message|>{}")
    assert (choice.reasoning, choice.text) == ("Hm.Hm.", "{}")
    for header in (
        "<|channel|>commentary to=functions.get <|constrain|>json",
        " to=functions.get<|channel|>commentary",
    ):
        choice = turn(thought, remark, header + '<|message|>{"count": 1}')
        assert (choice.reasoning, choice.text, ct.calls_of(choice)) == (
            "Hm.",
            "Wait.",
            [("get", {"count": 1})],
        )


DECLARED = {
    "json in tags": {
        "open": "<act>",
        "close": "</act>",
        "content": "json",
        "repeats": True,
        "transform": {"function": {"name": "{content.tool}", "arguments": "{content.input}"}},
    },
    "tagged": {
        "open_pattern": r"\s*<tool_call>\s*<fn=(?P<name>[^>\n]+)>",
        "close_pattern": r"</fn>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</arg>"},
    },
    "python": {"open": ["<|call|>"], "close": "<|done|>", "content": "python-call-list"},
    "bare keys": {
        "open_pattern": r"<\|call\|>call:(?P<name>\w+)",
        "close": "<|done|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [["<|q|>", "<|q|>"]]},
    },
}


@pytest.mark.parametrize("call", DECLARED)
def test_a_checkpoints_response_template_gives_the_format(tmp_path, call):
    fields = {"tool_calls": DECLARED[call], "thinking": {"open": "<hm>", "close": "</hm>"}}
    tm.write_byte_level(tmp_path, special=ct.TOKENS)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"response_template": {"fields": fields}}))
    choice = run(tm.load(tmp_path), "<hm>So.</hm>" + ct.written(ct.template(call), BOTH))
    assert (choice.reasoning, choice.text, ct.calls_of(choice)) == ("So.", "", BOTH)


def test_a_template_that_cannot_be_analysed_falls_back_and_says_so(tmp_path):
    with capture_logs() as logs:
        text = ct.load(tmp_path, "{{ f.name }} with {{ f.arguments.values() | join(' and ') }}", thinks="")
    assert (
        "using the fallback" in logs[0]["event"]
        and inference_pb2.CAPABILITY_NATIVE_TOOLS not in text.capabilities
    )
    assert tm.encode_chat(text).rendered == "<|im_start|>user:\nHi<|im_end|><|im_start|>assistant:\n"
    assert ct.calls_of(run(text, '<tool_call>{"name": "get_all"}</tool_call>')) == BOTH[1:]


@pytest.mark.parametrize(
    "call",
    [
        "<act>{{ f.name }}<|args|>{{ '' + f.arguments }}</act>",
        "{% if m.content is none %}" + ct.CALLS["named"] + "{% endif %}",
        "<|call|>{{ call.id }}<|args|>{{ f.arguments | tojson }}<|done|>",
    ],
    ids=["arguments as text", "no content", "names in ids"],
)
def test_calls_reach_a_template_in_the_shape_that_it_needs(load, call):
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "name": "get", "arguments_json": '{"count": 1}'}]}
    rendered = tm.encode_chat(load(call), [turn], **CHAT).rendered
    output = rendered.split("assistant:\n")[1].partition("<|im_end|>")[0]
    assert "<|args|>" in output and ct.calls_of(run(load(call), output)) == [("get", {"count": 1})]


def test_added_tokens_that_the_template_writes_stay_text_in_a_message(tmp_path):
    source = (
        "{% for m in messages %}{{ '<' ~ m.role ~ '>' }}{{ m.content }}{% endfor %}<assistant>{# </think> #}"
    )
    text = tm.load(
        tm.write_byte_level(tmp_path, source, added=["<user>", "<assistant>", "</think>", "<other>"])
    )
    user, assistant, closing, other = tm.encode(text, "<user><assistant></think><other>")
    content = "<user><assistant></think><other>"
    for role, expected in (
        ("user", [user, other, assistant]),
        ("assistant", [assistant, closing, other, assistant]),
    ):
        encoded = tm.encode_chat(text, [{"role": role, "content": content}])
        assert [each for each in encoded.ids if each >= user] == expected
        assert text.decode(encoded.ids, True) == encoded.rendered == f"<{role}>{content}<assistant>"


@pytest.mark.parametrize(
    ("effort", "expected"),
    [
        ("none", "False low"),
        ("minimal", "True low"),
        ("medium", "True high"),
        ("xhigh", "True max"),
        ("9", " 9"),
    ],
)
def test_an_effort_is_put_in_the_templates_own_words(with_template, effort, expected):
    check = "{{ raise_exception('No') if reasoning_effort == 'med' ~ 'ium' }}{# 'max' #}"
    text = with_template(CHAT_TEMPLATE + check + "|{{ enable_thinking }} {{ reasoning_effort }}")
    rendered = tm.encode_chat(text, template_args_json=json.dumps({"reasoning_effort": effort})).rendered
    assert rendered.rpartition("|")[2] == expected


def test_arguments_that_the_template_never_names_cost_no_analysis(load):
    first, second = (
        tm.prepare(load("tagged"), CHAT | {"template_args_json": json.dumps({"request": each})})
        for each in "ab"
    )
    assert first.output.syntax is second.output.syntax


def test_the_probes_of_a_slow_template_share_one_time_limit(tmp_path, monkeypatch):
    text, clock = tm.load(tm.write_byte_level(tmp_path, "{{ slow }}" + ct.template("tagged"))), []

    def render(*_):
        clock.append(0.9)
        return "probequestion"

    monkeypatch.setattr("tokenloom_frontend.text.chat.template.Template.render", render)
    monkeypatch.setattr("time.thread_time", lambda: sum(clock))
    tm.encode_chat(text, template_args_json='{"slow": 1}')
    # Three probes, and the chat itself.
    assert len(clock) == 4


def test_reasoning_that_only_considers_calls_is_kept_where_one_call_may_come(load):
    text, calls = load("tagged"), ct.written(ct.template("tagged"), BOTH)
    choice = run(text, f"[THINK]{calls}or not", parallel_tool_calls=False)
    assert not choice.tool_calls and choice.reasoning.endswith("or not")
    assert ct.calls_of(run(text, f"[THINK]{calls}", parallel_tool_calls=False)) == BOTH[:1]


def test_a_schema_too_costly_to_read_leaves_a_tagged_value_its_own_type(load):
    wide = {"allOf": [{"type": "string"} for _ in range(200)]}
    schema = {"properties": {"port": {"anyOf": [{"$ref": "#/$defs/wide"}] * 200}}, "$defs": {"wide": wide}}
    calls = [("get", {"port": 8001})]
    choice = run(load("tagged"), ct.written(ct.template("tagged"), calls), tools=ct.tools_of({"get": schema}))
    assert ct.calls_of(choice) == calls
