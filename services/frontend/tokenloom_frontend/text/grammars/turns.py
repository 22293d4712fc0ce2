"""The grammar of a whole answer: calls in the model's own format, a constraint, or a choice between them."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.text.formats.description import NAME, CallFormat
from tokenloom_frontend.text.formats.syntax import CallSyntax, Syntax
from tokenloom_frontend.text.grammars.lark import (
    ANY_TEXT,
    LarkBuilder,
    enforceable_schema,
    json_symbol,
    literal,
    packed,
    refusal,
)
from tokenloom_frontend.text.grammars.pairs import PairGrammar
from tokenloom_frontend.text.limits import MAX_CONVERSION_SECONDS
from tokenloom_frontend.text.schemas.enforceable import restricts

_ANY_OBJECT = {"type": "object", "additionalProperties": True}


def turn_grammar(
    constraint: str, chat: inference_pb2.Chat, tools: Mapping[str, Any], syntax: Syntax, parallel: bool
) -> str:
    """Empty if the model is free. `constraint` is in Lark, and `tools` has the schemas of those on offer."""
    turn = _TurnGrammar(chat, tools, syntax, parallel and not chat.tool_name)
    if chat.tool_name or chat.tool_mode == inference_pb2.TOOL_MODE_REQUIRED:
        if constraint:
            raise bad_field("constraint", "can't be combined with a required or named tool")
        return packed(turn.forced_calls())
    if constraint and tools and chat.tool_mode == inference_pb2.TOOL_MODE_AUTO:
        return packed(turn.calls_or_answer(), answer=constraint)
    if constraint:
        return packed(turn.answer(), answer=constraint) if turn.answer_opening else packed(constraint)
    return packed(turn.text_and_strict_calls()) if tools and any(tool.strict for tool in chat.tools) else ""


class _TurnGrammar:
    def __init__(
        self, chat: inference_pb2.Chat, tools: Mapping[str, Any], syntax: Syntax, parallel: bool
    ) -> None:
        self._chat, self._tools, self._syntax, self._parallel = chat, tools, syntax, parallel
        self._lark = LarkBuilder(syntax.atoms, "prompt.chat.tools")
        self._deadline = time.thread_time() + MAX_CONVERSION_SECONDS
        # By tool: the schema to enforce, and the field that it came from.
        self._schemas: dict[str, tuple[Any, str]] = {}
        self._arguments: dict[tuple[str, object], str] = {}
        opening = "" if chat.continue_last_message else syntax.form.answer_opening.lstrip("\n")
        self.answer_opening = self._lark.marker(opening)

    def forced_calls(self) -> str:
        self._choose_schemas(others="enforced")
        return self._lark.source(self._calls(self._syntax.form.calls[0]))

    def answer(self) -> str:
        return self._lark.source(f"{self.answer_opening} @answer")

    def calls_or_answer(self) -> str:
        self._choose_schemas(others="if possible")
        call = self._syntax.calls[0]
        calls = self._bare_object(call.form) if call.bare and call.form.keys else self._calls(call.form)
        return self._lark.source(f"{calls} | {self.answer_opening} @answer")

    def text_and_strict_calls(self) -> str:
        """Text is free until it starts a call, in any of the ways that the parser knows."""
        self._choose_schemas(others="free")
        lark, syntax = self._lark, self._syntax
        barred, at_start, after_text, ending_text = [], [], [], []
        if syntax.form.reasoning:
            # Some models put a newline before their reasoning, and it would start the answer.
            barred.append(rf"/\n/ {ANY_TEXT}")
        for call in syntax.calls:
            opening = call.form.opening.lstrip()
            tokens = [
                run for run in syntax.atoms.runs(opening + call.form.head) if run in syntax.atoms.tokens
            ]
            if tokens:
                barred.append(f"{ANY_TEXT} {literal(tokens[0])} {ANY_TEXT}")
                if tokens[0] in opening:
                    after_text.append(self._calls(call.form, opening[opening.index(tokens[0]) :]))
                else:
                    at_start.append(self._calls(call.form))
            elif call.bare:
                barred.append(self._bare_starts(call))
                at_start.append(self._calls(call.form))
            else:
                trigger = syntax.atoms.chunks(opening)[0]
                text = lark.rule(f"{ANY_TEXT} {literal(trigger)}", "[lazy]")
                ending_text.append(f"{text} {self._calls(call.form, opening.removeprefix(trigger))}")
        text = lark.terminal(" & ".join(["/(?s:.+)/", *(f"~({each})" for each in dict.fromkeys(barred))]))
        markers = [lark.marker(each) for each in syntax.form.silent if syntax.atoms.has_token(each)]
        earlier = f"{lark.either([f'{text}? {marker}' for marker in markers])}*" if markers else ""
        last = lark.either([f"{text}?", *at_start, *ending_text, *(f"{text}? {each}" for each in after_text)])
        return lark.source(f"{lark.either(['', self.answer_opening])} {earlier} {last}")

    def _choose_schemas(self, others: str) -> None:
        """`others` says what becomes of the schemas of tools that aren't strict."""
        for index, tool in enumerate(self._chat.tools):
            if self._chat.tool_name in ("", tool.name):
                self._check_time()
                field = f"prompt.chat.tools[{index}].parameters_json"
                self._schemas[tool.name] = _ANY_OBJECT, field
                if tool.strict or others != "free":
                    with contextlib.suppress(*[RequestError] * (others == "if possible" and not tool.strict)):
                        self._schemas[tool.name] = (
                            enforceable_schema(_as_arguments(self._tools[tool.name]), field),
                            field,
                        )

    def _check_time(self) -> None:
        """Each schema has a limit of its own, but there may be hundreds."""
        if time.thread_time() > self._deadline:
            raise refusal("prompt.chat.tools", "have schemas that together are too costly to enforce")

    def _calls(self, form: CallFormat, opening: str | None = None) -> str:
        """`opening` stands in for the format's own."""
        lark = self._lark

        def call(start: str) -> str:
            # A name is in one terminal with what follows, since it may be the start of another name.
            heads = {
                name: lark.marker(start + NAME + form.head, {NAME: literal(name)}) for name in self._schemas
            }
            return lark.either([f"{head} {self._arguments_of(name, form)}" for name, head in heads.items()])

        # Newlines after reasoning are no part of the answer.
        first = call(form.opening.lstrip("\n") if opening is None else opening)
        more = f"{call(form.between)}*" if self._parallel else ""
        return f"{first} {more} {lark.marker(form.closing)}"

    def _bare_object(self, form: CallFormat) -> str:
        """One call, cut into terminals as JSON is, so that an answer in JSON can start alike."""
        name_key, arguments_key = (literal(literal(key)) for key in form.keys or ())
        calls = [
            f"{literal(literal(name))} /, ?/ {arguments_key} /: ?/ {self._arguments_of(name, form)}"
            for name in self._schemas
        ]
        return f'"{{" {name_key} /: ?/ {self._lark.either(calls)} "}}"'

    def _bare_starts(self, call: CallSyntax) -> str:
        """The texts that the parser would take for calls, though they have no marker."""
        names, spaces = f"({' | '.join(map(literal, self._schemas))})", r"/\s*/"
        start = f" {spaces} ".join(map(literal, ["", *self._syntax.atoms.chunks(call.start)]))
        if call.form.keys:
            key = literal(literal(call.form.keys[0]))
            return rf'{start} {ANY_TEXT} {key} /\s*:\s*"/ {names} "\"" {ANY_TEXT}'
        return f"{start} {spaces} {names} /[^\\w.:\\/-]/ {ANY_TEXT}"

    def _arguments_of(self, name: str, form: CallFormat) -> str:
        if (name, form.pairs) not in self._arguments:
            self._check_time()
            schema, field = self._schemas[name]
            body = (
                PairGrammar(self._lark, form.pairs, schema, field).arguments()
                if form.pairs
                else json_symbol(schema)
            )
            self._arguments[name, form.pairs] = self._lark.rule(body)
        return self._arguments[name, form.pairs]


def _as_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool that names no parameter takes none, though its schema would allow any."""
    said = {word: value for word, value in schema.items() if word != "type" and value not in ({}, [])}
    takes_any = restricts(said) or "additionalProperties" in schema
    return {"type": "object"} | schema | ({} if takes_any else {"additionalProperties": False})
