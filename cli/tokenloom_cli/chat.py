"""`tokenloom chat`: a streaming client for the terminal."""

import contextlib
import io
import sys
from typing import Annotated, Any

import typer

import tokenloom
from tokenloom_cli.flags import refuse_non_finite
from tokenloom_cli.remote import connect, print_error, printable, with_remote_flags

Messages = list[dict[str, str]]

_CUT_SHORT = {"length": "the answer reached --max-tokens", "context_full": "the model's context is full"}


@with_remote_flags
def chat(
    message: Annotated[
        list[str] | None,
        typer.Argument(
            help="One message. Without it: what is piped in, or a conversation.", show_default=False
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Needed where several models are served.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in one answer.", min=1)] = None,
    temperature: Annotated[
        float, typer.Option(help="0 always takes the likeliest token.", min=0, callback=refuse_non_finite)
    ] = 0.3,
    seed: Annotated[int | None, typer.Option(help="Makes answers repeatable.", min=0)] = None,
    **remote: Any,
) -> None:
    """Talk to a running service. Ctrl-C stops an answer."""
    for file in (sys.stdin, sys.stdout):
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="replace")
    opening = [{"role": "system", "content": system}] if system else []
    options: tokenloom.GenerateOptions = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    options["model"] = model
    with connect(remote) as client:
        if message or not sys.stdin.isatty():
            text = " ".join(message) if message else sys.stdin.read().removeprefix("\ufeff")
            _answer_once(client, opening, text.replace("\r\n", "\n").strip(), options)
        else:
            _converse(client, opening, options)


def _answer_once(
    client: "tokenloom.Client", opening: Messages, text: str, options: "tokenloom.GenerateOptions"
) -> None:
    if not text:
        raise typer.BadParameter("the message is empty.")
    _, interrupted = _show_answer(client, [*opening, {"role": "user", "content": text}], options)
    if interrupted:
        raise typer.Exit(130)


def _converse(client: "tokenloom.Client", opening: Messages, options: "tokenloom.GenerateOptions") -> None:
    # Importing it gives `input` line editing and history.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401

    # A wrong model, or one with no chat template, fails now and not after each message has been typed.
    client.tokenize([*opening, {"role": "user", "content": "Hello"}], model=options["model"], timeout=10)
    name = printable(options["model"] or ", ".join(model.name for model in client.list_models(timeout=10)))
    print(f"Talking to {name}. Ctrl-C stops an answer, /new starts over, Ctrl-D leaves.")
    messages = opening
    while True:
        try:
            text = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if text == "/new":
            messages = opening
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                answer, _ = _show_answer(client, asked, options)
            except tokenloom.TokenloomError as error:
                # The turn is dropped, so that the conversation can go on.
                print_error(error, client.address)
            else:
                messages = [*asked, {"role": "assistant", "content": answer}]


def _show_answer(
    client: "tokenloom.Client", messages: Messages, options: "tokenloom.GenerateOptions"
) -> tuple[str, bool]:
    """Returns the answer, and whether Ctrl-C cut it short."""
    interrupted = False
    with client.stream(messages, **options) as stream:
        try:
            for delta in stream:
                print(printable(delta.text), end="", flush=True)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            result = stream.result
            if result.text or interrupted:
                print(flush=True)
    if result.choices and (note := _CUT_SHORT.get(result.choices[0].finish_reason or "")):
        print(f"({note})", file=sys.stderr)
    return result.text, interrupted
