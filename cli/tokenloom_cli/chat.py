"""`tokenloom chat`: a streaming client for the terminal."""

import contextlib
import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tokenloom
from tokenloom_cli.flags import refuse_non_finite
from tokenloom_cli.remote import connect, print_error, printable, with_remote_flags

Messages = list[dict[str, Any]]

_CUT_SHORT = {"length": "the answer reached --max-tokens", "context_full": "the model's context is full"}


@with_remote_flags
def chat(
    message: Annotated[
        list[str] | None,
        typer.Argument(
            help="One message. Without it: what is piped in, or a conversation.", show_default=False
        ),
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to go with the first message. May be repeated.")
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
    try:
        pictures = [path.read_bytes() for path in image or ()]
    except OSError as error:
        raise typer.BadParameter(_unreadable(error), param_hint="--image") from None
    with connect(remote) as client:
        if message or not sys.stdin.isatty():
            text = " ".join(message) if message else sys.stdin.read().removeprefix("\ufeff")
            _answer_once(client, opening, text.replace("\r\n", "\n").strip(), pictures, options)
        else:
            _converse(client, opening, pictures, options)


def _answer_once(
    client: "tokenloom.Client",
    opening: Messages,
    text: str,
    pictures: list[bytes],
    options: "tokenloom.GenerateOptions",
) -> None:
    if not (text or pictures):
        raise typer.BadParameter("the message is empty.")
    _, interrupted = _show_answer(client, [*opening, _question(text, pictures)], options)
    if interrupted:
        raise typer.Exit(130)


def _converse(
    client: "tokenloom.Client", opening: Messages, pictures: list[bytes], options: "tokenloom.GenerateOptions"
) -> None:
    # Importing it gives `input` line editing and history.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401

    # A wrong model, or one with no chat template, fails now and not after each message has been typed.
    client.tokenize([*opening, _question("Hello", pictures)], model=options["model"], timeout=10)
    name = printable(options["model"] or ", ".join(model.name for model in client.list_models(timeout=10)))
    print(f"Talking to {name}. Ctrl-C stops an answer, /new starts over, Ctrl-D leaves.")
    print("/image FILE attaches a picture to the next message.")
    messages = opening
    while True:
        try:
            text = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if text == "/new":
            messages, pictures = opening, []
        elif text.partition(" ")[0] == "/image":
            pictures = [*pictures, *_attach(text.removeprefix("/image"))]
        elif text:
            asked, pictures = [*messages, _question(text, pictures)], []
            try:
                answer, _ = _show_answer(client, asked, options)
            except tokenloom.TokenloomError as error:
                # The turn is dropped, so that the conversation can go on.
                print_error(error, client.address)
            else:
                messages = [*asked, {"role": "assistant", "content": answer}]


def _question(text: str, pictures: list[bytes]) -> dict[str, Any]:
    return {"role": "user", "content": [*({"image": picture} for picture in pictures), text]}


def _attach(typed: str) -> list[bytes]:
    """Terminals put quotes around the name of a file that is dropped on them."""
    if not (name := typed.strip().strip("'\"")):
        print("/image needs a file's name.", file=sys.stderr)
        return []
    try:
        return [Path(os.path.expanduser(name)).read_bytes()]  # noqa: PTH111
    except OSError as error:
        print(_unreadable(error), file=sys.stderr)
        return []


def _unreadable(error: OSError) -> str:
    return f"can't read {error.filename!r}: {error.strerror}."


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
