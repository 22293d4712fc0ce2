"""What answers a translated request: the frontend's core, or a gRPC channel."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import Message

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError

Result = TypeVar("Result")
DeltaWriter = Callable[[pb.GenerateStreamResponse], Awaitable[None]]


class NamedWeights(NamedTuple):
    """What a body's `model` stands for."""

    model: str
    adapter: str = ""


class InferenceBackend(ABC):
    """Failures are RequestErrors."""

    def __init__(self, names: dict[str, NamedWeights]) -> None:
        """`names` outlives this, so that only a name's first use costs a call."""
        self._names = names

    @abstractmethod
    async def call(self, rpc: str, request: Message) -> Any:
        """One of InferenceService's unary calls."""

    @abstractmethod
    async def offload(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs the translation of an answer of `size` bytes where it holds nobody up."""

    async def resolve(self, name: str) -> NamedWeights:
        """An unknown name passes as a model's, for the service to refuse."""
        if name and name not in self._names:
            listed: pb.ListModelsResponse = await self.call("ListModels", pb.ListModelsRequest())
            self._names |= served_names(listed)
            # Only executors know the adapters, and each that is ready has a fingerprint.
            if name not in self._names and not any(model.fingerprints for model in listed.models):
                raise RequestError("NOT_READY", "no executor is ready")
        return self._names.get(name) or NamedWeights(name)


class StreamingBackend(InferenceBackend):
    @abstractmethod
    async def stream(self, request: pb.GenerateRequest, write: DeltaWriter) -> None:
        """GenerateStream."""


def served_names(listed: pb.ListModelsResponse) -> dict[str, NamedWeights]:
    """An adapter goes by its own name, or by MODEL:ADAPTER if that is taken."""
    names = {model.name: NamedWeights(model.name) for model in listed.models}
    for model in listed.models:
        for adapter in model.adapters:
            name = f"{model.name}:{adapter}" if adapter in names else adapter
            names[name] = NamedWeights(model.name, adapter)
    return names
