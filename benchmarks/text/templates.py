"""How many chat templates have their own calls and reasoning understood.

    python -m benchmarks.text.templates FOLDER [--rename] [--verbose]

transformers renders a turn with each template in the folder. What follows the prompt is then fed to
Tokenloom's parser as a model's output, token by token and all at once. A template counts if transformers can
make it write a call, or a thought.
"""

import argparse
import json
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import jsonschema
import structlog
from transformers.utils.chat_template_utils import _compile_jinja_template

from tests.support import text_models as tm
from tokenloom_common.failures import RequestError
from tokenloom_executor.constraints.grammars import grammars_for

# The templates come without vocabularies, so what looks like a token is made one.
TOKEN = re.compile(
    r"<\|[^\s<>]*?\|?>|<[a-z_]+\|>|<｜[^<>]+?｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]|\]<\]minimax\[>\["  # noqa: RUF001
    r"|</?(?:[a-z]+:)?(?:think|tool_call|arg_key|arg_value|eos|bos|assistant|sep|SPECIAL_\d+|\w+_of_\w+)>"
)
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
THINKING = {"enable_thinking": True, "thinking": True, "thinking_mode": "enabled", "reasoning_effort": "high"}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where", "maxLength": 40},
        "days": {"type": "integer", "description": "How long", "minimum": 0, "maximum": 9},
        "hours": {"type": "array", "items": {"enum": ["am", "pm"]}, "description": "When", "maxItems": 3},
        "metric": {"type": "boolean", "description": "Units"},
        "zip": {"type": "string", "description": "Code", "pattern": "^[0-9]{4}$"},
    },
    "required": ["city"],
    "additionalProperties": False,
}
ARGUMENTS = {"city": "Zürich <old> & {new}", "days": 3, "hours": ["am", "pm"], "metric": False, "zip": "8001"}
FUNCTION = {"name": "get_weather", "description": "The forecast", "parameters": SCHEMA}
TOOL = {"name": "get_weather", "description": "The forecast", "parameters_json": json.dumps(SCHEMA)}
ASK, THOUGHT, ANSWER = "Will it rain?", "Clouds mean rain", "It will rain"


def calling_turns():
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        call = {
            "id": "a1b2c3d4e",
            "type": "function",
            "function": {"name": "get_weather", "arguments": arguments},
        }
        for more in ({"content": ""}, {"content": None}, {"content": "", "reasoning_content": ""}):
            yield {"role": "assistant", "tool_calls": [call], **more}


def thinking_turns():
    fields = dict.fromkeys(["reasoning_content", "thinking", "reasoning", "thought"], THOUGHT)
    yield {"role": "assistant", "content": ANSWER, **fields}
    chunks = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    yield {"role": "assistant", "content": chunks}
    yield next(calling_turns()) | fields


class Subject:
    def __init__(self, source):
        self.source, self.reference = source, _compile_jinja_template(source)
        turns = [self.render(turn, THINKING) for turn in (*calling_turns(), *thinking_turns())]
        tokens = sorted({*TOKEN.findall(source + "".join(turns)), *NAMED.values()})
        # As in real vocabularies, the tags of reasoning and calls are mostly added, and not special.
        added = [
            token for token in tokens if re.fullmatch(r"</?(\w+:)?(think|tool_call|arg_\w+)>|.DSML.", token)
        ]
        with tempfile.TemporaryDirectory() as folder:
            tm.write_byte_level(
                Path(folder), source, added, [token for token in tokens if token not in added]
            )
            (Path(folder) / "tokenizer_config.json").write_text(json.dumps(NAMED))
            self.text = tm.load(folder)

    def render(self, turn, variables):
        """What follows the question. With no turn, the prompt."""
        messages = [{"role": "user", "content": ASK}, *[turn] * bool(turn)]
        tools = [{"type": "function", "function": FUNCTION}]
        try:
            text = self.reference.render(
                messages=messages, tools=tools, add_generation_prompt=not turn, **NAMED, **variables
            )
        except Exception:
            return ""
        return text.rpartition(ASK)[2]

    def own_output(self, turns, shows, variables):
        """The first turn that the template writes, from where it parts from the prompt."""
        prompt = tm.encode(self.text, self.render(None, variables))
        for turn in turns:
            written = self.render(turn, variables)
            if shows in written and not re.search(f"[\"']{THOUGHT}", written):
                ids = tm.encode(self.text, written)
                shared = next(
                    (at for at, pair in enumerate(zip(prompt, ids, strict=False)) if len({*pair}) > 1),
                    len(prompt),
                )
                return ids[shared:]
        return None

    def task(self, variables, **chat):
        messages = [{"role": "user", "content": ASK}]
        return tm.prepare(
            self.text,
            {"messages": messages, "tools": [TOOL], "template_args_json": json.dumps(variables), **chat},
        )

    def parse(self, ids, variables):
        task = self.task(variables)
        endings = {*self.text.eos_ids, *task.turn_end_ids}
        ids = ids[: next((at for at, each in enumerate(ids) if each in endings), None)]
        streamed = tm.join(tm.stream(task, ids))
        whole = tm.join(tm.stream(self.task(variables), ids, every=len(ids) + 1))
        return streamed if streamed == whole else None

    def call_parses(self):
        if (ids := self.own_output(calling_turns(), "Zürich", {})) is None:
            return None
        choice = self.parse(ids, {})
        if not choice or choice.finish_reason != tm.TOOL_CALLS or choice.text.strip():
            return False
        return [(call.name, json.loads(call.arguments_json)) for call in choice.tool_calls] == [
            ("get_weather", ARGUMENTS)
        ]

    def reasoning_parses(self):
        if (ids := self.own_output(thinking_turns(), THOUGHT, THINKING)) is None:
            return None
        choice = self.parse(ids, THINKING)
        return bool(choice) and choice.reasoning.strip() == THOUGHT and choice.text.strip() in (ANSWER, "")

    def forced_calls_fit(self):
        """Random walks through the grammar of a required call, each then sent back in a next turn."""
        task = self.task({}, tool_mode="TOOL_MODE_REQUIRED")
        if task.reasoning:
            task.reasoning.max_tokens = 4
        endings = [*self.text.eos_ids, *task.turn_end_ids]
        start, chance = tm.compile_task(grammars_for(tm.hello_of(self.text)), task, endings), random.Random(0)
        for _ in range(5):
            choice = tm.join(tm.stream(task, tm.wander(start.fork(), endings, chance)))
            validator = jsonschema.Draft202012Validator(SCHEMA)
            if choice.finish_reason != tm.TOOL_CALLS or choice.text.strip():
                return False
            if not all(validator.is_valid(json.loads(call.arguments_json)) for call in choice.tool_calls):
                return False
            turn = {
                "role": "assistant",
                "content": "So.",
                "reasoning": "Hm.",
                "tool_calls": list(choice.tool_calls),
            }
            results = [
                {"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in choice.tool_calls
            ]
            tm.encode_chat(self.text, [{"role": "user", "content": ASK}, turn, *results], tools=[TOOL])
        return True


def renamed(source):
    """The same template for markers that no model has."""
    return re.sub(r"(?<=[<|/:\[])(think|tool_call|TOOL_CALLS|function|parameter|invoke|arg_)", r"Z\1", source)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a regex for the files' names")
    parser.add_argument("--rename", action="store_true", help="rename the usual markers first")
    parser.add_argument("--verbose", action="store_true", help="print each format that was found")
    options = parser.parse_args()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    passed, counted = Counter(), Counter()
    for path in sorted(options.folder.glob("*.jinja")):
        if not re.search(options.only, path.stem):
            continue
        source = path.read_text()
        subject, results = Subject(renamed(source) if options.rename else source), {}
        for check in (subject.call_parses, subject.reasoning_parses, subject.forced_calls_fit):
            try:
                skipped = check == subject.forced_calls_fit and results["call_parses"] is None
                results[check.__name__] = None if skipped else check()
            except RequestError as error:
                results[check.__name__] = False
                print(f"{path.stem}: {error}")
        counted.update(name for name, result in results.items() if result is not None)
        passed.update(name for name, result in results.items() if result)
        if failed := [name for name, result in results.items() if result is False]:
            print(f"{path.stem}: fails {', '.join(failed)}")
        if options.verbose:
            form = subject.text.analysis.syntax.form
            calls = str(form.calls[0]) if subject.text.analysis.origin else None
            print(f"  {path.stem}:", repr(calls), form.reasoning, repr(form.answer_opening), form.turn_ends)
    for name, count in counted.items():
        print(f"{name}: {passed[name]} of {count}")


if __name__ == "__main__":
    main()
