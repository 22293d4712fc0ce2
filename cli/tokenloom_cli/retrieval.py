"""`tokenloom embed` and `tokenloom rerank`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tokenloom_cli.remote import connect, with_remote_flags
from tokenloom_cli.tables import AsJson, print_table

_SHOWN_CHARS = 100

Texts = Annotated[list[str] | None, typer.Argument(help="Default: each line piped in.", show_default=False)]
ModelName = Annotated[str | None, typer.Option(help="Needed where several models are served.")]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut what is too long, in place of an error.")]


@with_remote_flags
def embed(
    texts: Texts = None,
    model: ModelName = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prefixes, such as query.")
    ] = None,
    dimensions: Annotated[int | None, typer.Option(help="Keep this many leading values.", min=1)] = None,
    truncate: Truncate = False,
    **remote: Any,
) -> None:
    """Print each text's vector as a line of JSON."""
    with connect(remote) as client:
        inputs = _given_or_piped(texts, "text")
        answer = client.embed(
            inputs, model=model, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
    for vector in answer.vectors:
        print(json.dumps(vector))


@with_remote_flags
def rerank(
    query: Annotated[str, typer.Argument(help="What the documents should answer.", show_default=False)],
    documents: Texts = None,
    model: ModelName = None,
    top_n: Annotated[int | None, typer.Option(help="Print only the best so many.", min=1)] = None,
    truncate: Truncate = False,
    as_json: AsJson = False,
    **remote: Any,
) -> None:
    """Order documents by their relevance to a query."""
    with connect(remote) as client:
        documents = _given_or_piped(documents, "document")
        results = client.rerank(query, documents, model=model, top_n=top_n, truncate=truncate).results
    if as_json:
        print(json.dumps([asdict(each) | {"document": documents[each.index]} for each in results], indent=2))
    else:
        rows = ([each.index, f"{each.score:.4f}", documents[each.index][:_SHOWN_CHARS]] for each in results)
        print_table(["index", "score", "document"], rows, justify="left")


def _given_or_piped(texts: list[str] | None, noun: str) -> list[str]:
    """An empty line is an empty text, so that indices are line numbers less one."""
    if not texts and not sys.stdin.isatty():
        texts = [line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer.read().splitlines()]
    if not texts:
        raise typer.BadParameter(f"give at least one {noun}, or pipe in one on each line.")
    return texts
