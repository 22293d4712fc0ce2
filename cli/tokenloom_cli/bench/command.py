"""The flags of `tokenloom bench`, and its sweep over loads."""

import importlib.util
import math
import os
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import BadParameter, Option

from tokenloom_cli.bench import output
from tokenloom_cli.bench.report import Report
from tokenloom_cli.remote import Remote, printable, with_remote_flags


@with_remote_flags
def bench(
    concurrency: Annotated[str | None, Option(help="Streams at once, as in 1,4,16. Default: 1,4,16.")] = None,
    rate: Annotated[str | None, Option(help="Or Poisson arrivals a second, as in 0.5,1,2.")] = None,
    requests: Annotated[
        int | None,
        Option(help="For each load. Default: 2 a stream or 20 s of arrivals, and the whole file.", min=1),
    ] = None,
    prompt_tokens: Annotated[int | None, Option(help="A random prompt's length. Default: 64.", min=1)] = None,
    shared_prefix: Annotated[int, Option(help="How many of those tokens prompts share.", min=0)] = 0,
    prefixes: Annotated[int, Option(help="How many different shared prefixes there are.", min=1)] = 1,
    prompts: Annotated[
        Path | None,
        Option(help="A JSON Lines file, in place of random prompts.", exists=True, dir_okay=False),
    ] = None,
    output_tokens: Annotated[int, Option(help="Tokens in each answer.", min=1, max=2**31)] = 64,
    model: Annotated[str | None, Option(help="Needed where several models are served.")] = None,
    seed: Annotated[int, Option(help="Of the random prompts and arrivals.")] = 0,
    json_file: Annotated[
        Path | None, Option("--json", help="Write JSON here. With -, print it and no table.", dir_okay=False)
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw a .png, .svg or .pdf here.", dir_okay=False)] = None,
    **remote: Any,
) -> None:
    """Measure a running service's throughput and latency. Exits with 1 if a request fails.

    With a URL as --address, such as http://127.0.0.1:8000, it measures any server of OpenAI's API.
    """
    # Here, so that the commands that serve start without them.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from tokenloom.v1.inference_pb2 import GenerateRequest
    from tokenloom_cli.bench.load import is_url, run_load
    from tokenloom_cli.bench.prompts import random_prompts, read_prompts
    from tokenloom_cli.bench.served import served_model

    kind, levels = _levels(concurrency, rate)
    _check_outputs(json_file, plot)
    if requests and not rate and requests < max(levels):
        raise BadParameter(f"--requests {requests} can't fill {max(levels)} streams: lower --concurrency.")
    if prompts and (prompt_tokens or shared_prefix):
        raise BadParameter("--prompt-tokens and --shared-prefix are for random prompts, not for --prompts.")
    length = prompt_tokens or 64
    if shared_prefix > length or (prefixes > 1 and not shared_prefix):
        raise BadParameter(f"--shared-prefix must be from 1 to --prompt-tokens, which is {length}.")
    try:
        lines = read_prompts(prompts) if prompts else None
    except (OSError, ValueError) as error:
        raise BadParameter(printable(f"{prompts}: {error}")) from None

    reports: dict[float, Report] = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with served_model(remote, model) as served:
        # Answers cut short by the context would pass for the load that was asked for.
        if not lines and 0 < served.context_length < length + output_tokens:
            raise BadParameter(
                f"--prompt-tokens and --output-tokens exceed the model's context of {served.context_length}."
            )
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
            for number, level in enumerate(levels):
                usual = max(8, math.ceil(level * (20 if rate else 2)))
                count = requests or max(usual, len(lines or ()))
                pool = lines or random_prompts(
                    count,
                    length,
                    served.vocab_size,
                    prefix_length=shared_prefix,
                    prefixes=prefixes,
                    # Another server may ignore the salt below.
                    seed=seed + number if is_url(remote["address"]) else seed,
                )
                # No load, and no second pass over the file, may find an earlier one's pages in the cache.
                salt = uuid.uuid4().hex
                task = progress.add_task(f"{kind} {level:g}", total=count)
                reports[level] = run_load(
                    prompts=[pool[i % len(pool)] for i in range(count)],
                    output_tokens=output_tokens,
                    concurrency=None if rate else int(level),
                    rate=level if rate else None,
                    overrides=[
                        GenerateRequest(model=served.name, cache_salt=f"{salt}{i // len(pool)}")
                        for i in range(count)
                    ],
                    seed=seed,
                    on_done=lambda _, task=task: progress.advance(task),  # type: ignore[misc]
                    **Remote(**remote).client_arguments(),
                )
    _show(kind, reports, json_file, plot)


def _levels(concurrency: str | None, rate: str | None) -> tuple[str, list[float]]:
    if concurrency and rate:
        raise BadParameter("give --concurrency or --rate, not both.")
    kind, text = ("rate", rate) if rate else ("concurrency", concurrency or "1,4,16")
    try:
        levels = [float(part) if rate else int(part) for part in text.split(",")]
    except ValueError:
        levels = []
    if not levels or not all(0 < level <= 100_000 for level in levels):
        raise BadParameter(f"--{kind} takes numbers above 0 and up to 100000, as in 1,4,16, not {text!r}.")
    return kind, list(dict.fromkeys(levels))


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Before the run, whose results would be lost."""
    for path in json_file, plot:
        if path and str(path) != "-" and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise BadParameter(f"can't write {path}: its folder is missing or read-only.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("--plot takes a .png, .svg or .pdf file.")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise BadParameter("--plot needs matplotlib: pip install matplotlib")


def _show(kind: str, reports: output.Reports, json_file: Path | None, plot: Path | None) -> None:
    if str(json_file) == "-":
        print(output.as_json(kind, reports))
    else:
        output.print_reports(kind, reports)
        if json_file:
            json_file.write_text(output.as_json(kind, reports) + "\n")
    if plot:
        output.plot(kind, reports, plot)
    if any(report.cpu_seconds > 0.8 * report.seconds for report in reports.values()):
        print("warning: the load generator ran out of CPU, so the service may be faster", file=sys.stderr)
    failures = {t.reason: t.message for report in reports.values() for t in report.traces if t.reason}
    for reason, message in failures.items():
        count = sum(report.failures.get(reason, 0) for report in reports.values())
        print(printable(f"error: {count} failed with {reason}, such as: {message}"), file=sys.stderr)
    if failures:
        raise typer.Exit(1)
