"""Formats that a template's rendering can't show: overrides, fallbacks, and gpt-oss's channels."""

from collections.abc import Callable
from dataclasses import replace

from tokenloom_frontend.text.formats.description import (
    ANY,
    ID,
    CallFormat,
    OutputFormat,
    Pairs,
    ReasoningFormat,
)

THINK = ReasoningFormat("<think>", "</think>")


def as_object(
    before: str, between: str, after: str, keys: tuple[str, str] = ("name", "arguments")
) -> CallFormat:
    start = f'{{"{keys[0]}": "'
    return CallFormat(before + start, f'", "{keys[1]}": ', "}" + between + start, "}" + after, keys=keys)


def as_python(before: str, after: str) -> CallFormat:
    pairs = Pairs("", ", ", "=", quote='"', constants=("True", "False", "None"))
    return CallFormat(before + "[", "(", "), ", ")]" + after, pairs)


HERMES = (as_object("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),)
LLAMA3 = tuple(as_object(tag, "; ", "", ("name", "parameters")) for tag in ("", "<|python_tag|>"))
_MISTRAL_OBJECTS = (as_object("[TOOL_CALLS][", ", ", "]"), as_object("[TOOL_CALLS]", ", ", ""))
# Mistral's later models write the name outside the JSON.
_MISTRAL_NAMED = tuple(
    CallFormat("[TOOL_CALLS]", head, "[TOOL_CALLS]", "") for head in ("[ARGS]", f"[CALL_ID]{ID}[ARGS]", "")
)


def named_calls(name: str, mentions: Callable[[str], bool]) -> tuple[CallFormat, ...]:
    """For a value of --tool-format."""
    if name == "mistral":
        return _MISTRAL_NAMED + _MISTRAL_OBJECTS if mentions("[ARGS]") else _MISTRAL_OBJECTS + _MISTRAL_NAMED
    return {"hermes": HERMES, "llama3": LLAMA3}[name]


def hinted_calls(mentions: Callable[[str], bool]) -> tuple[CallFormat, ...]:
    """For a template that never writes a call itself, though its model was taught one of these."""
    if mentions("[TOOL_CALLS]"):
        return named_calls("mistral", mentions)
    if mentions("<tool_call>"):
        return () if mentions("<function=") or mentions("<arg_key>") else HERMES
    if mentions("<|tool_call|>"):
        return (as_object("<|tool_call|>[", ", ", "]"),)
    if mentions("<|tool_list_start|>") or mentions("List of tools: ["):
        return (as_python("<|tool_call_start|>", "<|tool_call_end|>"),)
    return LLAMA3 if mentions("ipython") and mentions('"parameters": ') else ()


# A turn is a row of messages, whose headers the model writes in another order than its template does.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_TO_TOOL = "<|channel|>commentary to=functions."
_CHANNEL_CALL = CallFormat(_TO_TOOL, " <|constrain|>json<|message|>", _NEXT_MESSAGE + _TO_TOOL, "")
CHANNELS = OutputFormat(
    calls=(
        _CHANNEL_CALL,
        *(
            replace(_CHANNEL_CALL, opening=opening, head=f"{ANY}<|message|>")
            for opening in (_TO_TOOL, "<|channel|>analysis to=functions.", " to=functions.")
        ),
    ),
    reasoning=ReasoningFormat("<|channel|>analysis<|message|>", _NEXT_MESSAGE, starts_turns=True),
    answer_opening="<|channel|>final<|message|>",
    silent=("<|channel|>commentary<|message|>", f"<|channel|>{ANY}<|message|>", _NEXT_MESSAGE),
    afterthought=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    turn_ends=("<|return|>", "<|call|>"),
)


def has_channels(mentions: Callable[[str], bool]) -> bool:
    return all(map(mentions, ("<|channel|>analysis", "<|channel|>final", "<|call|>")))
