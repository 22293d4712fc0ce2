"""Answers a batch's lines, several at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import tokenloom
from tokenloom_cli.batch.backend import RemoteBackend
from tokenloom_cli.batch.files import BatchLine, BatchOutput
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.openai.errors import error_body, status_of
from tokenloom_frontend.openai.exchange import Exchange, run_together
from tokenloom_frontend.openai.routes import ROUTES


async def answer_lines(
    lines: Iterator[BatchLine],
    output: BatchOutput,
    client_arguments: dict[str, Any],
    *,
    model: str | None,
    concurrency: int,
    patience_seconds: float,
    on_answer: Callable[[], None],
) -> None:
    async def work() -> None:
        for line in lines:
            await _answer(line, model, backend, output)
            on_answer()

    async with tokenloom.AsyncClient(**client_arguments) as client:
        backend = RemoteBackend(client, patience_seconds)
        if model:
            await backend.check_model(model)
        await run_together(work() for _ in range(concurrency))


async def _answer(line: BatchLine, model: str | None, backend: RemoteBackend, output: BatchOutput) -> None:
    exchange, status, problem = None, 200, None
    try:
        exchange = _translate(line, model)
        with exchange.naming_fields():
            body = await exchange.answer(backend)
    except RequestError as error:
        status, body = status_of(error), error_body(error)
        problem = body["error"] | {"message": f"line {line.number}: {body['error']['message']}"}
    # A line that was never sent has no response.
    response = {"status_code": status, "request_id": line.id, "body": body} if exchange else None
    output.write(line, response, problem)


def _translate(line: BatchLine, model: str | None) -> Exchange:
    if line.problem:
        raise RequestError("BAD_FIELD", line.problem)
    url, body = line.value.get("url"), line.value.get("body")
    if line.value.get("method") not in (None, "POST", "post"):
        raise bad_field("method", "must be POST")
    if not isinstance(url, str) or url not in ROUTES:
        raise bad_field("url", f"must be one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise bad_field("body", "must be an object")
    kind = ROUTES[url]
    # The answer is written whole in any case.
    return kind(kind.schema.read(body | {"model": body.get("model") or model, "stream": None}), line.id)
