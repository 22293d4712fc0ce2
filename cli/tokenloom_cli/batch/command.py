"""The flags of `tokenloom batch`, and its progress."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, BadParameter, Option

from tokenloom_cli.flags import refuse_non_finite
from tokenloom_cli.remote import Remote, connect, printable, with_remote_flags

# Between progress lines, where there is no terminal to draw a bar on.
_REPORT_SECONDS = 10


@with_remote_flags
def batch(
    requests: Annotated[
        Path, Argument(metavar="IN", help="OpenAI batch lines: custom_id, url, body.", exists=True)
    ],
    answers: Annotated[Path, Argument(metavar="OUT", help="Gets a line for each, in the order they end.")],
    model: Annotated[str | None, Option(help="For lines whose body names none.")] = None,
    concurrency: Annotated[int, Option(help="Lines in flight at once.", min=1, max=4096)] = 32,
    retry_seconds: Annotated[
        float,
        Option(
            help="Stop once the service has been full or away this long.", min=0, callback=refuse_non_finite
        ),
    ] = 600,
    **remote: Any,
) -> None:
    """Run a file of OpenAI requests at low priority. Run it again to resume. Exits with 1 if unfinished."""
    # Here, so that the commands that serve start without them.
    import uvloop
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from tokenloom_cli.batch.files import BatchOutput, BatchStopped, read_lines
    from tokenloom_cli.batch.running import answer_lines

    if not requests.is_file() or (answers.exists() and (not answers.is_file() or answers.samefile(requests))):
        raise BadParameter("IN and OUT must be two plain files, since a batch resumes by reading both.")
    # A wrong address or token ends the command now, not after the retries.
    with connect(remote, timeout=30) as client:
        client.list_models()
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    done, reported_at = 0, time.monotonic()

    def report() -> None:
        print(f"{done} of {total} lines answered, {output.failed} with an error", file=sys.stderr)

    def advance() -> None:
        nonlocal done, reported_at
        done += 1
        progress.advance(task)
        if progress.disable and time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            report()

    try:
        with answers.open("a+b") as file, progress:
            output = BatchOutput(file)
            answered = [output.has(line) for line in read_lines(requests)]
            done, total = sum(answered), len(answered)
            task = progress.add_task("lines", total=total, completed=done)
            work = answer_lines(
                (line for line in read_lines(requests) if not output.has(line)),
                output,
                Remote(**remote).client_arguments(),
                model=model,
                concurrency=concurrency,
                patience_seconds=retry_seconds,
                on_answer=advance,
            )
            uvloop.run(work)
    except (BatchStopped, OSError, UnicodeError) as error:
        print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        raise typer.Exit(1) from None
    report()
