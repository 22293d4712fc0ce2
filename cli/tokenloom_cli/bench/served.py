"""Finds the model to measure, through either API, and warms it up."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import typer
import uvloop

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_cli.bench.http_streams import HttpFailure, HttpStreams
from tokenloom_cli.bench.load import is_url, run_load
from tokenloom_cli.remote import Remote, connect, printable

# For a server that doesn't say. No model in use has fewer ids.
_SMALL_VOCABULARY = 32000


@contextlib.contextmanager
def served_model(remote: Mapping[str, Any], name: str | None) -> Iterator[pb.Model]:
    """Its context length is 0 if unknown. A failure, in the block too, ends the command with one line."""
    if not is_url(remote["address"]):
        with connect(remote) as client:
            # This also lets the service refuse a wrong name.
            name = client.generate([0], model=name, max_tokens=2, timeout=300).model
            model = next(each for each in client.list_models() if each.name == name)
            yield pb.Model(name=name, vocab_size=model.vocab_size, context_length=model.context_length)
        return
    arguments = Remote(**remote).client_arguments()
    try:
        streams = HttpStreams(**arguments)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    try:
        served = uvloop.run(_find(streams, name))
        overrides = pb.GenerateRequest(model=served.name)
        (trace,) = run_load(
            prompts=["Hi"], output_tokens=2, concurrency=1, overrides=overrides, **arguments
        ).traces
        if trace.reason:
            raise HttpFailure(trace.reason, trace.message)
        yield served
    except HttpFailure as failure:
        print(f"error: {printable(' '.join(str(failure).split()))}", file=sys.stderr)
        raise typer.Exit(1) from None


async def _find(streams: HttpStreams, name: str | None) -> pb.Model:
    with contextlib.closing(streams):
        cards = {card["id"]: card for card in await streams.models()}
    models = [each for each, card in cards.items() if not card.get("parent")]
    if not name and len(models) != 1:
        raise typer.BadParameter(printable(f"--model must name one of the server's: {', '.join(cards)}."))
    card = cards.get(name := name or models[0], {})
    size = card.get("vocab_size") or _SMALL_VOCABULARY
    return pb.Model(name=name, vocab_size=size, context_length=card.get("max_model_len"))
