"""A service's gRPC API as the backend of OpenAI's requests, at low priority and with retries."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import grpc
from google.rpc import code_pb2

import tokenloom
from tokenloom.v1 import common_pb2, inference_pb2_grpc
from tokenloom_cli.batch.files import BatchStopped
from tokenloom_common.failures import RequestError
from tokenloom_common.statuses import from_status
from tokenloom_frontend.openai.backend import InferenceBackend, NamedWeights, Result
from tokenloom_frontend.openai.errors import refusal, status_of

# For a failure that the request itself may be causing.
_TRIES = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0


class RemoteBackend(InferenceBackend):
    def __init__(self, client: tokenloom.AsyncClient, patience_seconds: float) -> None:
        """Raises BatchStopped once the service has served nothing for `patience_seconds`."""
        super().__init__({})
        self._stub = inference_pb2_grpc.InferenceServiceStub(client.channel)
        self._arguments = client.call_arguments()
        self._patience_seconds = patience_seconds
        # Since when every call has been put off.
        self._refused_since: float | None = None

    async def call(self, rpc: str, request: Any) -> Any:
        if works := "priority" in request.DESCRIPTOR.fields_by_name:
            request.priority = common_pb2.PRIORITY_LOW
        failures, pause = itertools.count(1), _FIRST_PAUSE_SECONDS
        while True:
            try:
                response = await getattr(self._stub, rpc)(request, **self._arguments)
            except grpc.aio.AioRpcError as failure:
                error = _request_error(failure)
            else:
                if works:
                    self._refused_since = None
                return response
            status = status_of(error)
            if status == HTTPStatus.UNAUTHORIZED:
                raise BatchStopped(error.message)
            if status in (429, 503) and error.reason != "EXECUTOR_LOST":
                self._check_patience(error)
            elif status < 500 or next(failures) == _TRIES:
                raise error
            await asyncio.sleep((error.retry_seconds or 0) + pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    async def resolve(self, name: str) -> NamedWeights:
        """Waits for an executor, as a call does: without one, nobody knows the adapters."""
        while True:
            try:
                return await super().resolve(name)
            except RequestError as error:
                if error.reason != "NOT_READY":
                    raise
                self._check_patience(error)
            await asyncio.sleep(min(self._patience_seconds, 1))

    async def check_model(self, name: str) -> None:
        """A misspelt --model would otherwise give every line its error for good."""
        await self.resolve(name)
        if name not in self._names:
            raise BatchStopped(f"--model is {name!r}, and the service has only {', '.join(self._names)}")

    async def offload(self, size: int, work: Callable[[], Result]) -> Result:
        return work()

    def _check_patience(self, error: RequestError) -> None:
        self._refused_since = self._refused_since or time.monotonic()
        if time.monotonic() - self._refused_since >= self._patience_seconds:
            raise BatchStopped(f"nothing was served for {self._patience_seconds:g} s: {error.message}")


def _request_error(failure: grpc.aio.AioRpcError) -> RequestError:
    if error := from_status(failure):
        return error
    code, message = failure.code(), failure.details() or ""
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    # A server that stops cancels its calls.
    gone = code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    return RequestError(code.name, message, code_pb2.UNAVAILABLE if gone else code.value[0])
