"""The asyncio client."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self, TypeVar, Unpack, cast

import grpc

from tokenloom import _calls, _options
from tokenloom._callbacks import Action, Event, Outcome, cuts_short, outcome
from tokenloom._connection import BaseClient, ReadinessWait
from tokenloom._errors import TokenloomError, client_closed, from_rpc_error
from tokenloom._options import CallOptions, ChatOptions, GenerateOptions, ModelOptions, Prompt, ScoreOptions
from tokenloom._results import Embeddings, Generation, Ranking, Scores
from tokenloom._retries import Attempts
from tokenloom._streams import AsyncStream, task_is_cancelled
from tokenloom.sessions import AsyncSession
from tokenloom.sessions._opening import opens
from tokenloom.sessions._transports import AsyncioStream
from tokenloom.v1 import admin_pb2, inference_pb2

T = TypeVar("T")


class AsyncClient(BaseClient):
    """`Client` for asyncio, tied to the event loop of its first call. Cancelling a task cancels its call."""

    _grpc = grpc.aio

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
        """The whole answer to text, token ids or a list of chat messages."""
        return await self._run(_calls.generate(prompt, options))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream:
        """Starts a generation, and returns an iterator of its deltas."""
        return self._stream(AsyncStream, _calls.generate_stream(prompt, options))

    async def generate_with_callback(
        self,
        prompt: Prompt,
        callback: Callable[[Event], Awaitable[Action | None] | Action | None],
        **options: Unpack[GenerateOptions],
    ) -> Outcome:
        """Calls back with each delta. Stop cancels the request, and so does an exception, which passes on."""
        stopped = False
        async with self.stream(prompt, **options) as stream:
            while not stopped and (event := await stream._next_event()):
                action = callback(event)
                stopped = cuts_short(await action if inspect.isawaitable(action) else action, event)
        return outcome(stream.result, stopped)

    async def score(
        self, prompt: Prompt, continuations: Iterable[Prompt], **options: Unpack[ScoreOptions]
    ) -> Scores:
        """The log-probability of each continuation of the prompt."""
        return await self._run(_calls.score(prompt, continuations, options))

    async def embed(self, inputs: Iterable[Prompt], **options: Unpack[_options.EmbedOptions]) -> Embeddings:
        return await self._run(_calls.embed(inputs, options))

    async def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[_options.RerankOptions]
    ) -> Ranking:
        """Orders the documents by their relevance to the query."""
        return await self._run(_calls.rerank(query, documents, options))

    @opens
    async def session(self, *, near_snapshot: str = "", **options: Unpack[ModelOptions]) -> AsyncSession:
        """Opens a stream for driving the model pass by pass. `timeout` bounds its whole life."""
        listing, model = _calls.models_for_session(options), options.get("model") or ""

        async def attempt(attempts: Attempts) -> AsyncSession:
            models = await self._attempt(listing, attempts)
            stream = AsyncioStream(self.channel, self._attempt_arguments(options, attempts))
            return await AsyncSession._start(stream, models, model, near_snapshot)

        return await self._retrying(options, attempt)

    async def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """The ids that `generate` would run for this prompt."""
        return await self._run(_calls.tokenize(prompt, options))

    async def detokenize(
        self, token_ids: Iterable[int], **options: Unpack[_options.DetokenizeOptions]
    ) -> str:
        return await self._run(_calls.detokenize(token_ids, options))

    async def list_models(self, **options: Unpack[CallOptions]) -> list[inference_pb2.Model]:
        return await self._run(_calls.list_models(options))

    async def stats(self, **options: Unpack[CallOptions]) -> list[admin_pb2.ExecutorStats]:
        """One entry for each executor that the frontend knows."""
        return await self._run(_calls.stats(options))

    async def clear_prefix_cache(self, **options: Unpack[ModelOptions]) -> None:
        await self._run(_calls.clear_prefix_cache(options))

    async def close_session(self, session_id: str, **options: Unpack[CallOptions]) -> None:
        """Ends anyone's session, by its id in `stats`."""
        await self._run(_calls.close_session(session_id, options))

    async def derive_adapter(
        self,
        base: str,
        name: str,
        seeds: Iterable[int],
        weights: Iterable[float],
        **options: Unpack[ModelOptions],
    ) -> None:
        """Writes base + sum(weights[i] * noise(seeds[i])) as a new adapter."""
        await self._run(_calls.derive_adapter(base, name, seeds, weights, options))

    async def check_health(self, **options: Unpack[CallOptions]) -> None:
        """Raises unless the service says SERVING."""
        await self._run(_calls.check_health(options))

    async def wait_until_ready(self, timeout: float | None = None) -> None:
        """Checks health until it passes. After `timeout` seconds, raises the last check's error."""
        wait = ReadinessWait(timeout)
        while True:
            try:
                return await self.check_health(timeout=wait.check_seconds(), max_retries=0)
            except TokenloomError as error:
                await asyncio.sleep(wait.pause_after(error))

    @property
    def channel(self) -> grpc.aio.Channel:
        """For the stubs in `tokenloom.v1`. Pass them `call_arguments()`."""
        return cast(grpc.aio.Channel, self._connect())

    async def aclose(self) -> None:
        """Cancels any open calls."""
        if channel := self._release():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, call: _calls.UnaryCall[T]) -> T:
        return await self._retrying(call.options, partial(self._attempt, call))

    async def _retrying(self, options: Mapping[str, Any], attempt: Callable[[Attempts], Awaitable[T]]) -> T:
        attempts = self._attempts(options)
        while True:
            try:
                return await attempt(attempts)
            except TokenloomError as error:
                await asyncio.sleep(attempts.pause_after(error))
                if self._closed.is_set():
                    raise client_closed() from error

    async def _attempt(self, call: _calls.UnaryCall[T], attempts: Attempts) -> T:
        try:
            response = await self._start(call, attempts)
        except grpc.RpcError as error:
            raise call.refine(from_rpc_error(error)) from None
        except asyncio.CancelledError:
            if task_is_cancelled():
                raise
            raise client_closed() from None
        return call.read(response)
