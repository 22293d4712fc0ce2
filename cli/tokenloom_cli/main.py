"""The `tokenloom` command and its subcommands."""

import sys
from typing import Annotated

import typer

import tokenloom
from tokenloom.internal.startup import StartupError
from tokenloom_cli import chat, health, lifeline, services, stats
from tokenloom_cli.bench.command import bench

# Typer's own tracebacks can print local variables, and those hold prompts.
app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(services.up)
app.command()(services.frontend)
app.command()(services.executor)
app.command()(chat.chat)
app.command()(health.health)
app.command()(stats.stats)
app.command()(bench)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenloom {tokenloom.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An LLM inference service over gRPC."""


def main() -> None:
    supervisor = lifeline.attach()
    try:
        app(prog_name="tokenloom")
    except StartupError as error:
        line = " ".join(str(error).split())
        if supervisor is None:
            print(f"error: {line}", file=sys.stderr)
        else:
            lifeline.report(supervisor, line)
        sys.exit(1)
