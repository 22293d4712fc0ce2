"""Small chat templates, one for each kind of format, written for these tests."""

import json
import re

from jinja2 import Environment

from tests.support import text_models as tm

_TURNS = """\
{%- macro show(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v.items() %}{{ k }}:{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ '\\n' }}
{%- if m.reasoning_content %}THINKS{% endif %}
{%- if m.role == 'assistant' and not m.tool_calls %}ANSWERS{% else %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls %}{% set f, first, last = call.function, loop.first, loop.last %}CALL{% endfor %}
{{- END if m.tool_calls else '<|im_end|>' }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{{ '\\n' }}{% endif %}"""
_EACH = "{% for k, v in f.arguments.items() %}"
CALLS = {
    "json in tags": '<act>\n{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}\n</act>',
    "json list": "{{ '[CALLS][' if first else ', ' }}{{ f | tojson }}{{ ']' if last }}",
    "bare json": "{{ raise_exception('One call') if not first }}{{ f | tojson }}",
    "named": "<|call|>tools.{{ f.name }}:{{ loop.index0 }}<|args|>{{ f.arguments | tojson }}<|done|>",
    "tagged": "<tool_call>\n<fn={{ f.name }}>\n"
    + _EACH
    + "<arg={{ k }}>\n{{ show(v) }}\n</arg>\n{% endfor %}"
    "</fn>\n</tool_call>",
    "keys and values": "<act>{{ f.name }}"
    + _EACH
    + "<key>{{ k }}</key><val>{{ show(v) }}</val>{% endfor %}</act>",
    "typed": "{{ '<acts>' if first }}<use name=\"{{ f.name }}\">" + _EACH + '<in name="{{ k }}" '
    "text=\"{{ 'yes' if v is string else 'no' }}\">{{ show(v) }}</in>{% endfor %}</use>"
    "{{ '</acts>' if last }}",
    "cdata": '<use name="{{ f.name }}">' + _EACH + '<in name="{{ k }}">'
    "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else show(v) }}</in>{% endfor %}</use>",
    "python": "{{ '<|call|>[' if first else ', ' }}{{ f.name }}("
    + _EACH
    + "{{ k }}={{ ([v] | string)[1:-1] }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|done|>' if last }}",
    "bare keys": "<|call|>call:{{ f.name }}{{ bare(f.arguments) }}<|done|>",
}
TOKENS = [
    "<act>",
    "</act>",
    "[CALLS]",
    "<|call|>",
    "<|args|>",
    "<|done|>",
    "<tool_call>",
    "</tool_call>",
    "<|q|>",
]
TOKENS += ["<key>", "</key>", "<val>", "</val>", "[THINK]", "[/THINK]"]
KINDS = {"spelled": {}, "added": {"added": TOKENS}, "special": {"special": TOKENS}}


def template(
    call, thinks="[THINK]{{ m.reasoning_content }}[/THINK]", answers="{{ m.content }}", end="<|im_end|>"
):
    parts = {"CALL": CALLS.get(call, call), "THINKS": thinks, "ANSWERS": answers, "END": repr(end)}
    # Jinja would drop a newline after a block.
    return re.sub(
        r"\b(CALL|THINKS|ANSWERS|END)\b", lambda m: parts[m[0]].replace("\n", "{{ '\\n' }}"), _TURNS
    )


def written(source, calls=(), **message):
    """What a model with this template would write, by Jinja alone."""
    jinja = Environment()
    jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = {"role": "assistant", "content": "", "tool_calls": calls, **message}
    text = jinja.from_string(source).render(messages=[turn], raise_exception=None)
    return text.removeprefix("<|im_start|>assistant:\n").removesuffix("<|im_end|>")


def load(folder, call, kind="special", **parts):
    return tm.load(tm.write_byte_level(folder, template(call, **parts), **KINDS[kind]))


def tools_of(schemas, **more):
    return [{"name": name, "parameters_json": json.dumps(schema), **more} for name, schema in schemas.items()]


def calls_of(choice):
    return [(call.name, json.loads(call.arguments_json)) for call in choice.tool_calls]
