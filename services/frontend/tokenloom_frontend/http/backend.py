"""The core, as one caller's backend."""

from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.call import Caller
from tokenloom_frontend.core.inference import InferenceCalls
from tokenloom_frontend.core.workers import Workers
from tokenloom_frontend.openai.backend import DeltaWriter, NamedWeights, Result, StreamingBackend

# A message's JSON, and the objects that it is made from, take about this many times its bytes.
_JSON_GROWTH = 16


class CoreBackend(StreamingBackend):
    def __init__(
        self, calls: InferenceCalls, workers: Workers, caller: Caller, names: dict[str, NamedWeights]
    ) -> None:
        super().__init__(names)
        self._calls = calls
        self._workers = workers
        self._caller = caller

    async def call(self, rpc: str, request: Message) -> Any:
        name = "list_models" if rpc == "ListModels" else rpc.lower()
        serve: Callable[[Message, Caller], Awaitable[Any]] = getattr(self._calls, name)
        return await serve(request, self._caller)

    async def resolve(self, name: str) -> NamedWeights:
        account = self._caller.account
        is_model = not name or self._names.get(name) == NamedWeights(name)
        # As over gRPC, a tenant isn't told whether an adapter that it may not use exists.
        if not (is_model or account.may_use(name.rpartition(":")[2])):
            message = f"model is {name[:256]!r}, which tenant {account.name!r} may not use"
            raise RequestError("NOT_ALLOWED", message, field="model")
        return await super().resolve(name)

    async def stream(self, request: pb.GenerateRequest, write: DeltaWriter) -> None:
        begun = False

        async def relay(response: pb.GenerateStreamResponse) -> None:
            nonlocal begun
            # A first message with no token only ends the choices, and its error can still be a status.
            if begun := begun or any(choice.token_ids for choice in response.choices):
                await write(response)

        await self._calls.generate_stream(request, self._caller, relay)

    async def offload(self, size: int, work: Callable[[], Result]) -> Result:
        return await self._workers.build(size * _JSON_GROWTH, work)
