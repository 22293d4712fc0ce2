import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import text_models as tm
from tests.support.tiny_models import CHAT_TEMPLATE
from tokenloom_frontend.text.formats import known
from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.description import OutputFormat
from tokenloom_frontend.text.formats.syntax import Syntax
from tokenloom_frontend.text.output.tool_calls import ToolCallParser

TOOLS = {"tools": [{"name": "f"}, {"name": "g"}]}
TAGS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
A = '{"a": [1, {"b": "} ] \\" \\\\"}], "c": "é"}'
BOTH = [("f", A), ("g", "{}")]
# The format, what the model writes, and the text and calls that it means.
OUTPUTS = [
    (
        "hermes",
        f'Wait.\n<tool_call>\n{{"name": "f", "arguments": {A}}}\n</tool_call>\n'
        '<tool_call>{"name":"g"}</tool_call>\nDone',
        "Wait.\nDone",
        BOTH,
    ),
    ("hermes", f'<tool_call>{{"arguments": {A}, "name": "f"}}', "", BOTH[:1]),
    ("hermes", f'1 <<tool_call>{{"name": "f", "arguments": {json.dumps(A)}}}</tool_call>', "1 <", BOTH[:1]),
    ("hermes", '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", BOTH[1:]),
    ("hermes", '{"name": "f"} <tool_cal', '{"name": "f"} <tool_cal', []),
    ("llama3", f'{{"name": "f", "parameters": {A}}}; {{"name": "g", "parameters": {{}}}}', "", BOTH),
    ("llama3", f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {A}}}', "", BOTH[:1]),
    ("llama3", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    ("llama3", 'Use {"name": "f"}', 'Use {"name": "f"}', []),
    ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {A}, "id": "x"}}, {{"name": "g"}}]', "", BOTH),
    ("mistral", f"[1] [TOOL_CALLS]f[ARGS]{A}[TOOL_CALLS]g[ARGS]{{}}", "[1] ", BOTH),
    ("hermes", f'<tool_call>{{"name": "f", "arguments": {A}}}\n<tool_call>{{"name": "g"}}<b>', "<b>", BOTH),
]


@pytest.fixture(
    scope="module", params=[{}, {"added": TAGS}, {"special": TAGS}], ids=["spelled", "added", "special"]
)
def texts(request, tmp_path_factory):
    folder = tm.write_byte_level(tmp_path_factory.mktemp("tools"), **request.param)
    return {name: tm.load(folder, tool_format=name) for name in ("hermes", "llama3", "mistral")}


def run(text, output, reason=tm.STOP, chat=TOOLS, **request):
    return tm.join(tm.stream(tm.prepare(text, chat, **request), tm.encode(text, output), reason))


def calls_of(choice):
    return [(call.name, call.arguments_json) for call in choice.tool_calls]


@functools.cache
def syntax_of(name):
    return Syntax(OutputFormat(known.named_calls(name, lambda _: False)), Atoms({}), ())


def parse(form, chunks):
    parser = ToolCallParser(syntax_of(form), {"f": {}, "g": {}})
    text = "".join(map(parser.feed, chunks)) + parser.feed("", last=True)
    return text, [(delta.name, "".join(delta.arguments)) for delta in parser.deltas]


@pytest.mark.parametrize(("form", "output", "text", "calls"), OUTPUTS, ids=range(len(OUTPUTS)))
def test_calls_are_parsed_from_the_stream(texts, form, output, text, calls):
    choice = run(texts[form], output)
    assert (choice.text, calls_of(choice)) == (text, calls)
    assert choice.finish_reason == (tm.TOOL_CALLS if calls else tm.STOP)
    assert len({call.id for call in choice.tool_calls if len(call.id) == 9}) == len(calls)
    assert all(parse(form, [output[:at], output[at:]]) == (text, calls) for at in range(len(output)))


values = st.recursive(
    st.none() | st.integers() | st.text(max_size=4) | st.sampled_from([*TAGS, "}", '"', "\\"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)
arguments = st.dictionaries(st.text(max_size=3), values, max_size=3)


@given(st.lists(st.tuples(st.sampled_from("fg"), arguments), min_size=1, max_size=3))
def test_strings_may_hold_braces_and_tags(calls):
    for form in ("hermes", "llama3", "mistral"):
        output = syntax_of(form).form.calls[0].write([{"name": n, "arguments": a} for n, a in calls])
        text, parsed = parse(form, output)
        assert (text, [(name, json.loads(source)) for name, source in parsed]) == ("", calls)


@given(st.lists(st.sampled_from([*TAGS, *'{}[]",: f', '"name"', '"arguments"', '{"name": "f"']), max_size=12))
def test_output_that_holds_no_call_is_kept_whole(chunks):
    for form in ("hermes", "llama3", "mistral"):
        text, calls = parse(form, chunks)
        assert (text, calls) == parse(form, ["".join(chunks)])
        assert calls or text == "".join(chunks)


@pytest.mark.parametrize("reason", [tm.LENGTH, tm.STOP])
def test_an_unfinished_call_keeps_its_arguments_and_its_reason(texts, reason):
    choice = run(texts["hermes"], '<tool_call>\n{"name": "f", "arguments": {"a": "Par', reason)
    assert (choice.text, calls_of(choice), choice.finish_reason) == ("", [("f", '{"a": "Par')], reason)


def test_stop_strings_leave_calls_whole(texts):
    choice = run(texts["hermes"], OUTPUTS[0][1], stopping={"strings": ["}", "one"]})
    assert (choice.text, calls_of(choice), choice.stop_string) == ("Wait.\nD", BOTH, "one")


def test_calls_are_not_looked_for_in_reasoning_or_when_turned_off(tiny_text):
    call = '<tool_call>{"name": "f"}</tool_call>'
    thought = run(tiny_text, f"<think>{call}</think>")
    assert (thought.reasoning, calls_of(thought)) == (call, [])
    assert run(tiny_text, call, chat=TOOLS | {"tool_mode": "TOOL_MODE_NONE"}).text == call


def test_call_ids_differ_between_choices_and_repeat_with_the_request(tiny_text):
    def ids(**sampling):
        task = tm.prepare(tiny_text, TOOLS, sampling=sampling)
        output = tm.encode(tiny_text, '<tool_call>{"name": "f"}')
        return [tm.join(tm.stream(task, output)).tool_calls[0].id for _ in range(2)]

    # A caller repeats an unseeded request by sending the seed that the response gave.
    assert ids() == ids(seed=7) and len(set(ids())) == 2


@pytest.mark.parametrize(
    ("clue", "case"), [("<tool_call>", 0), ('ipython "parameters": ', 5), ("[TOOL_CALLS]", 9), ("", 0)]
)
def test_the_format_is_told_from_the_template(with_template, clue, case):
    assert calls_of(run(with_template(f"{{# {clue} #}}{CHAT_TEMPLATE}"), OUTPUTS[case][1])) == BOTH
