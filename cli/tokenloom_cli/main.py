"""The `tokenloom` command and its subcommands."""

import sys
from typing import Annotated

import typer

import tokenloom
from tokenloom_cli.batch.command import batch
from tokenloom_cli.bench.command import bench
from tokenloom_cli.chat import chat
from tokenloom_cli.flags import GroupedCommand
from tokenloom_cli.health import health
from tokenloom_cli.models import models
from tokenloom_cli.retrieval import embed, rerank
from tokenloom_cli.services import executor, frontend, up
from tokenloom_cli.stats import stats
from tokenloom_common.failures import StartupError

# Typer's own tracebacks can print local variables, and those hold prompts.
app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (up, frontend, executor, chat, embed, rerank, health, models, stats, bench, batch):
    app.command(cls=GroupedCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokenloom {tokenloom.__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """An LLM inference service over gRPC and OpenAI's HTTP API."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="tokenloom")
    except StartupError as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(1)
