"""One request in OpenAI's form, and its answer."""

import asyncio
import contextlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, ClassVar

import orjson

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.openai.backend import InferenceBackend, StreamingBackend
from tokenloom_frontend.openai.bodies import Json, Prompts, RequestBody
from tokenloom_frontend.openai.errors import Renaming, rename_field
from tokenloom_frontend.text.limits import check_count

# Sends server-sent events. It waits while the client isn't reading.
EventWriter = Callable[[bytes], Awaitable[None]]

MAX_PROMPTS = 2048
_LINE_BREAKS = re.compile("\x85|\u2028|\u2029".encode())


class Exchange(ABC):
    """Making one checks and translates the body, which is work for a thread. It keeps no part of the body."""

    schema: ClassVar[type[RequestBody]]
    # Under which a body that is refused here is logged and counted.
    rpc: ClassVar[str]

    def __init__(self, body: Any, request_id: str) -> None:
        self.model: str = body.model
        self.request_id = request_id
        self.created = int(time.time())
        self.renamings: list[Renaming] = []

    @abstractmethod
    async def answer(self, backend: InferenceBackend) -> Json:
        """The whole answer, for orjson."""

    @contextlib.contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Errors from the backend come out with the body's names for their fields."""
        try:
            yield
        except RequestError as error:
            rename_field(error, self.renamings)
            raise


class StreamableExchange(Exchange):
    rpc = "Generate"

    def __init__(self, body: Any, request_id: str) -> None:
        super().__init__(body, request_id)
        self.streamed: bool = body.stream

    @abstractmethod
    async def stream(self, backend: StreamingBackend, write: EventWriter) -> None:
        """Writes nothing before the first token, so that an early failure can still be a status."""

    @abstractmethod
    def failure_events(self, error: RequestError) -> bytes:
        """What ends a stream that failed after it had begun."""


def json_line(value: Json) -> bytes:
    """JSON may hold Unicode's own line breaks as they are, but httpx and `str.splitlines` cut at them."""
    line = orjson.dumps(value)
    return (
        line if line.isascii() else _LINE_BREAKS.sub(lambda found: rb"\u%04x" % ord(found[0].decode()), line)
    )


def prompt_messages(prompts: Prompts, field: str) -> list[pb.Prompt]:
    if isinstance(prompts, str):
        return [pb.Prompt(text=prompts)]
    if not prompts:
        raise bad_field(field, "is empty")
    several: list[Any] = [prompts] if isinstance(prompts[0], int) else prompts
    check_count(field, len(several), MAX_PROMPTS, "entries")
    return [
        pb.Prompt(text=one) if isinstance(one, str) else pb.Prompt(tokens={"ids": one}) for one in several
    ]


async def token_ids(backend: InferenceBackend, model: str, prompt: pb.Prompt) -> list[int]:
    if prompt.HasField("tokens"):
        return list(prompt.tokens.ids)
    tokenized = await backend.call("Tokenize", pb.TokenizeRequest(model=model, prompt=prompt))
    return list(tokenized.token_ids)


async def spelled(backend: InferenceBackend, model: str, ids: list[int]) -> str:
    """The text of the ids, special tokens included."""
    request = pb.DetokenizeRequest(model=model, token_ids=ids, keep_special_tokens=True)
    response: pb.DetokenizeResponse = await backend.call("Detokenize", request)
    return response.text


async def run_together(works: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure ends them all."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for work in works:
                tasks.create_task(work)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
