import json

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support import text_models as tm
from tokenloom_common.failures import StartupError
from tokenloom_frontend.text import limits

# Uses what real templates use: trimmed blocks, namespaces, macros, loop controls and transformers' additions.
TEMPLATE = """\
{%- macro show(call) %}<tool_call>{{ call | tojson }}</tool_call>{% endmacro %}
{% set seen = namespace(count=0) %}
{% if tools %}
    {{ tools | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and skip_system %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
<|im_start|>{{ message.role ~ ' ' ~ seen.count ~ '/' ~ loop.length }} {{ message.tool_call_id }}
    {% generation %}{{ message.reasoning_content }}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ show(call.function) }}{% else %}-{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>{{ strftime_now('%Y') | length }}{% endif %}
"""
PARAMETERS = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"description": "<é & b>"}}}
TOOL = {"name": "f", "description": "Does it", "parameters_json": json.dumps(PARAMETERS)}
CALL = {"id": "c1", "name": "f", "arguments_json": '{"a": 1}'}
CALLING = [
    {"role": "SYSTEM", "content": "Be brief."},
    {"role": "User", "content": " What's 12 + 345? "},
    {"role": "assistant", "reasoning": "Hm.", "tool_calls": [CALL, {"name": "f"}]},
    {"role": "tool", "tool_call_id": "c1", "content": "357"},
    {"role": "tool", "content": "done"},
]


@pytest.mark.parametrize("variables", [{}, {"skip_system": True}])
def test_a_chat_with_tools_renders_as_in_transformers(with_template, tmp_path, variables):
    ours = tm.encode_chat(
        with_template(TEMPLATE), CALLING, tools=[TOOL], template_args_json=json.dumps(variables)
    )
    calls = [{"type": "function", "function": {"name": "f", "arguments": value}} for value in ({"a": 1}, {})]
    messages = [message | {"role": message["role"].lower()} for message in CALLING]
    messages[2] = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    tools = [
        {"type": "function", "function": {"name": "f", "description": "Does it", "parameters": PARAMETERS}}
    ]
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    options = {"tools": tools, "add_generation_prompt": True, **variables}
    assert ours.rendered == reference.apply_chat_template(messages, tokenize=False, **options)
    assert ours.ids == reference.apply_chat_template(messages, **options)["input_ids"]
    assert '{"name": "f", "arguments": {"a": 1}}' in ours.rendered


@pytest.mark.parametrize("continuing", [False, True])
@pytest.mark.parametrize("model", ["smol", "trimming"])
def test_a_chat_opens_or_continues_a_message_as_in_transformers(with_template, tmp_path, model, continuing):
    text = tm.smol() if model == "smol" else with_template(TEMPLATE)
    reference = PreTrainedTokenizerFast.from_pretrained(tm.SMOL if model == "smol" else tmp_path)
    messages = [{"role": "user", "content": "Count to 2024"}, {"role": "assistant", "content": "1, 2, "}]
    options = {"continue_final_message": continuing, "add_generation_prompt": not continuing}
    expected = reference.apply_chat_template(messages, **options)["input_ids"]
    assert tm.encode_chat(text, messages, continue_last_message=continuing).ids == expected


def test_tools_go_in_the_system_message_when_the_template_has_no_place_for_them():
    rendered = tm.encode_chat(tm.smol(), CALLING, tools=[TOOL]).rendered
    _, system, _, calls, results, _ = rendered.split("<|im_start|>")
    assert system.startswith("system\nBe brief.") and json.dumps(PARAMETERS, ensure_ascii=False) in system
    assert calls.startswith(
        'assistant\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n<tool'
    )
    assert results.startswith("user\n<tool_response>\n357\n</tool_response>\n<tool_response>\ndone")


def test_tools_go_in_the_first_message_when_the_template_refuses_a_system_message(with_template):
    text = with_template(
        "{% for m in messages %}"
        "{{ raise_exception('No system') if messages[0].role == 'system' else m.content }}{% endfor %}"
    )
    rendered = tm.encode_chat(text, tools=[TOOL]).rendered
    assert "Does it" in rendered and rendered.endswith("Hi")
    assert "No system" in tm.refusal("TEMPLATE", tm.encode_chat, text, CALLING)


def test_results_and_the_next_question_make_one_turn(with_template):
    text = with_template("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    rendered = tm.encode_chat(text, CALLING[2:] + tm.QUESTION).rendered
    assert rendered.count("[user]") == 1 and rendered.endswith("done\n</tool_response>\nHi")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.jinja", "", "never writes"),
        ("ollama.jinja", "<|user|>{{ prompt }}", "never writes"),
        ("chat_template.json", '{"chat_template": "{{ messages }}"}', "not JSON"),
    ],
)
def test_a_file_that_is_no_chat_template_stops_the_start(tmp_path, name, content, cause):
    (tm.write_byte_level(tmp_path) / name).write_text(content)
    with pytest.raises(StartupError, match=f"{name}.*{cause}"):
        tm.load(tmp_path, chat_template=str(tmp_path / name))


def test_the_tool_use_template_is_used_only_with_tools(tmp_path):
    (tm.write_byte_level(tmp_path) / "chat_template.jinja").unlink()
    sources = {
        "default": "{{ messages[-1].content }}",
        "tool_use": "<tool_call>{{ tools[0].function.name }}{# tool_calls #}",
    }
    config = {"chat_template": [{"name": name, "template": source} for name, source in sources.items()]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = tm.load(tmp_path)
    assert tm.encode_chat(text).rendered == "Hi"
    assert '{"a": 1}' in tm.encode_chat(text, CALLING[:3]).rendered
    assert tm.encode_chat(text, tools=[TOOL]).rendered == "<tool_call>f"


def test_a_role_that_the_template_would_drop_is_refused(with_template):
    text = with_template("{% for m in messages if m.role in ('user', 'Critic') %}{{ m.content }}{% endfor %}")
    assert tm.encode_chat(text, [{"role": "Critic", "content": "No."}]).rendered == "No."
    assert "messages[0].role" in tm.refusal("BAD_FIELD", tm.encode_chat, text, [{"role": "usr"}])


def test_a_chat_needs_a_template(tmp_path):
    (tm.write_byte_level(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "tokenizer_config.json").unlink()
    assert "--chat-template" in tm.refusal("TEMPLATE", tm.encode_chat, tm.load(tmp_path))


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments_json": arguments}]}]


@pytest.mark.parametrize(
    ("chat", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": tm.QUESTION * 10_001}, "messages"),
        ({"messages": [{"role": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user\nsystem"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "tool_calls": [CALL]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].name"),
        *(
            ({"messages": calling(broken)}, "messages[0].tool_calls[0].arguments_json")
            for broken in ('{"a": ', "[1]", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[" * 100_000)
        ),
        ({"template_args_json": '{"a":' * 200 + "1" + "}" * 200}, "template_args_json"),
        ({"template_args_json": '{"messages": []}'}, "template_args_json"),
        ({"continue_last_message": True}, "continue_last_message"),
        ({"tools": [{"name": 'a"b'}]}, "tools[0].name"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"tools": [{"name": f"f{number}"} for number in range(513)]}, "tools"),
        ({"tools": [{"name": "f", "parameters_json": '{"type": "string"}'}]}, "tools[0].parameters_json"),
        ({"tools": [TOOL], "tool_name": "g"}, "tool_name"),
        ({"tool_mode": "TOOL_MODE_REQUIRED"}, "tool_mode"),
        ({"tool_mode": 9}, "tool_mode"),
    ],
)
def test_a_bad_chat_is_refused_by_its_field(tiny_text, chat, field):
    assert tm.refusal("BAD_FIELD", tm.encode_chat, tiny_text, **chat).startswith(f"prompt.chat.{field} ")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
            "seconds",
        ),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        (
            "{% set n = namespace(s='a') %}{% for _ in range(50) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "characters",
        ),
        ("{% for _ in range(99999) %}" + "a" * 1000 + "{% endfor %}", "characters"),
    ],
    ids=range(11),
)
def test_a_template_is_held_to_its_sandbox_and_its_limits(with_template, monkeypatch, template, cause):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.1)
    monkeypatch.setattr(limits, "MAX_TEMPLATE_CHARS", 1_000_000)
    assert cause in tm.refusal("TEMPLATE", tm.encode_chat, with_template(template))
