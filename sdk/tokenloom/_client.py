"""The blocking client."""

import time
from collections.abc import Callable, Iterable, Mapping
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
from tokenloom._streams import Stream
from tokenloom.sessions import Session
from tokenloom.v1 import admin_pb2, inference_pb2

T = TypeVar("T")


class Client(BaseClient):
    """One connection to a frontend, which threads may share. A failed call raises TokenloomError."""

    _grpc = grpc

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
        """The whole answer to text, token ids or a list of chat messages."""
        return self._run(_calls.generate(prompt, options))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Starts a generation, and returns an iterator of its deltas."""
        return self._stream(Stream, _calls.generate_stream(prompt, options))

    def generate_with_callback(
        self, prompt: Prompt, callback: Callable[[Event], Action | None], **options: Unpack[GenerateOptions]
    ) -> Outcome:
        """Calls back with each delta. Stop cancels the request, and so does an exception, which passes on."""
        stopped = False
        with self.stream(prompt, **options) as stream:
            while not stopped and (event := stream._next_event()):
                stopped = cuts_short(callback(event), event)
        return outcome(stream.result, stopped)

    def score(
        self, prompt: Prompt, continuations: Iterable[Prompt], **options: Unpack[ScoreOptions]
    ) -> Scores:
        """The log-probability of each continuation of the prompt."""
        return self._run(_calls.score(prompt, continuations, options))

    def embed(self, inputs: Iterable[Prompt], **options: Unpack[_options.EmbedOptions]) -> Embeddings:
        return self._run(_calls.embed(inputs, options))

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[_options.RerankOptions]
    ) -> Ranking:
        """Orders the documents by their relevance to the query."""
        return self._run(_calls.rerank(query, documents, options))

    def session(self, *, near_snapshot: str = "", **options: Unpack[ModelOptions]) -> Session:
        """Opens a stream for driving the model pass by pass. `timeout` bounds its whole life."""
        listing, model = _calls.models_for_session(options), options.get("model") or ""

        def attempt(attempts: Attempts) -> Session:
            models = self._attempt(listing, attempts)
            return Session(
                self.channel, self._attempt_arguments(options, attempts), models, model, near_snapshot
            )

        return self._retrying(options, attempt)

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """The ids that `generate` would run for this prompt."""
        return self._run(_calls.tokenize(prompt, options))

    def detokenize(self, token_ids: Iterable[int], **options: Unpack[_options.DetokenizeOptions]) -> str:
        return self._run(_calls.detokenize(token_ids, options))

    def list_models(self, **options: Unpack[CallOptions]) -> list[inference_pb2.Model]:
        return self._run(_calls.list_models(options))

    def stats(self, **options: Unpack[CallOptions]) -> list[admin_pb2.ExecutorStats]:
        """One entry for each executor that the frontend knows."""
        return self._run(_calls.stats(options))

    def clear_prefix_cache(self, **options: Unpack[ModelOptions]) -> None:
        self._run(_calls.clear_prefix_cache(options))

    def close_session(self, session_id: str, **options: Unpack[CallOptions]) -> None:
        """Ends anyone's session, by its id in `stats`."""
        self._run(_calls.close_session(session_id, options))

    def derive_adapter(
        self,
        base: str,
        name: str,
        seeds: Iterable[int],
        weights: Iterable[float],
        **options: Unpack[ModelOptions],
    ) -> None:
        """Writes base + sum(weights[i] * noise(seeds[i])) as a new adapter."""
        self._run(_calls.derive_adapter(base, name, seeds, weights, options))

    def check_health(self, **options: Unpack[CallOptions]) -> None:
        """Raises unless the service says SERVING."""
        self._run(_calls.check_health(options))

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Checks health until it passes. After `timeout` seconds, raises the last check's error."""
        wait = ReadinessWait(timeout)
        while True:
            try:
                return self.check_health(timeout=wait.check_seconds(), max_retries=0)
            except TokenloomError as error:
                time.sleep(wait.pause_after(error))

    @property
    def channel(self) -> grpc.Channel:
        """For the stubs in `tokenloom.v1`. Pass them `call_arguments()`."""
        return cast(grpc.Channel, self._connect())

    def close(self) -> None:
        """Cancels any open calls."""
        if channel := self._release():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, call: _calls.UnaryCall[T]) -> T:
        return self._retrying(call.options, partial(self._attempt, call))

    def _retrying(self, options: Mapping[str, Any], attempt: Callable[[Attempts], T]) -> T:
        attempts = self._attempts(options)
        while True:
            try:
                return attempt(attempts)
            except TokenloomError as error:
                if self._closed.wait(attempts.pause_after(error)):
                    raise client_closed() from error

    def _attempt(self, call: _calls.UnaryCall[T], attempts: Attempts) -> T:
        try:
            response = self._start(call, attempts)
        except grpc.RpcError as error:
            raise call.refine(from_rpc_error(error)) from None
        return call.read(response)
