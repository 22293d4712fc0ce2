"""Jinja as transformers sets it up for chat templates, with bounds on time and size."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokenloom_common.failures import RequestError
from tokenloom_frontend.text import limits
from tokenloom_frontend.text.vocabulary.spellings import BREAK, Spellings

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))
_MAX_INTEGER_BITS = 65_536


class Template:
    def __init__(self, source: str, spellings: Callable[[], Spellings]) -> None:
        """`spellings` gives the tokens that users' text mustn't spell."""
        self.source = source
        sandbox = _Sandbox(spellings)
        try:
            self._compiled = sandbox.from_string(_AddBounds().visit(sandbox.parse(source)))
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        deadline = _deadline.set(time.thread_time() + limits.MAX_TEMPLATE_SECONDS)
        stretches, chars = [], 0
        try:
            for stretch in self._compiled.generate(variables):
                _check_size(chars := chars + len(stretch))
                stretches.append(stretch)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError("TEMPLATE", f"the chat template failed: {str(error)[:500]}") from error
        finally:
            _deadline.reset(deadline)
        return "".join(stretches)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def __init__(self, spellings: Callable[[], Spellings]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self._spellings = spellings
        self.filters.update(tojson=_to_json, replace=self._replace, _timed=_timed, _sized=_sized)
        self.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        if isinstance(text := getattr(function, "__self__", None), str) and function.__name__ == "replace":
            return self._replace(text, *args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_INTEGER_BITS:
                _raise(f"it made a number of more than {_MAX_INTEGER_BITS} bits")
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple) and isinstance(count, int):
                    _check_size(len(items) * count)
        return _sized(super().call_binop(context, operator, left, right))

    def _replace(self, text: Any, old: Any, new: Any, count: int | None = None) -> str:
        """Taking something out of a user's text mustn't join what is left into a special token."""
        text, old, new = str(text), str(old), str(new)
        _check_size(len(text) + text.count(old) * (len(new) - len(old)))
        replaced: str = text.replace(old, new, -1 if count is None else count)
        spellings = self._spellings()
        return (
            replaced if spellings.found_in(text) or spellings.found_in(new) else spellings.break_up(replaced)
        )


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _AddBounds(NodeTransformer):
    """The sandbox has no hook for loops, or for the ~ operator."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_sized", [], [], None, None, lineno=node.lineno)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _sized(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        _raise(f"it ran for more than {limits.MAX_TEMPLATE_SECONDS:g} seconds")


def _check_size(chars: int) -> None:
    if chars > limits.MAX_TEMPLATE_CHARS:
        _raise(f"it made more than {limits.MAX_TEMPLATE_CHARS} characters")


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return text.replace(json.dumps(BREAK)[1:-1], BREAK) if ensure_ascii else text
