"""Each RPC as a value: what to send, and how to read the answer. Both clients run these."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

import grpc
from google.protobuf import empty_pb2, message_factory, wrappers_pb2
from google.protobuf.message import Message

from tokenloom import _options
from tokenloom._errors import TokenloomError, from_failure, make_error
from tokenloom._options import CallOptions, GenerateOptions, ModelOptions, Prompt, ScoreOptions
from tokenloom._requests import build_request
from tokenloom._results import (
    Embeddings,
    Generation,
    Ranking,
    Scores,
    read_embeddings,
    read_generation,
    read_ranking,
    read_scores,
)
from tokenloom.v1 import admin_pb2, inference_pb2

T = TypeVar("T")

_METHODS = {
    method.name: method
    for module in (inference_pb2, admin_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_SERVING = 1


@dataclass(frozen=True)
class UnaryCall(Generic[T]):
    method: str
    request: Message
    response_type: type[Message]
    read: Callable[[Any], T]
    options: Mapping[str, Any]

    def once(self) -> "UnaryCall[T]":
        """For a call that must not be retried: a lost answer would make the second attempt fail."""
        return replace(self, options={**self.options, "max_retries": 0})

    def refine(self, error: TokenloomError) -> TokenloomError:
        """gRPC's own failures know no request id, but we may."""
        error.request_id = error.request_id or self.options.get("request_id") or ""
        return error


def _call(
    rpc: str, read: Callable[[Any], T], allowed: Any, options: Mapping[str, Any], /, **required: Any
) -> UnaryCall[T]:
    method = _METHODS[rpc]
    request = build_request(message_factory.GetMessageClass(method.input_type), allowed, options, **required)
    path = f"/{method.containing_service.full_name}/{rpc}"
    return UnaryCall(path, request, message_factory.GetMessageClass(method.output_type), read, options)


def _nothing(_: object) -> None:
    return None


def generate(prompt: Prompt, options: GenerateOptions) -> UnaryCall[Generation]:
    def read(response: inference_pb2.GenerateResponse) -> Generation:
        generation = read_generation(response)
        if response.HasField("failure"):
            raise from_failure(response.failure, generation)
        return generation

    # A failed status has no room for the output so far.
    return _call("Generate", read, GenerateOptions, options, prompt=prompt, return_partial=True)


def generate_stream(prompt: Prompt, options: GenerateOptions) -> UnaryCall[None]:
    return _call("GenerateStream", _nothing, GenerateOptions, options, prompt=prompt)


def score(prompt: Prompt, continuations: Iterable[Prompt], options: ScoreOptions) -> UnaryCall[Scores]:
    return _call("Score", read_scores, ScoreOptions, options, prompt=prompt, continuations=continuations)


def embed(inputs: Iterable[Prompt], options: _options.EmbedOptions) -> UnaryCall[Embeddings]:
    return _call("Embed", read_embeddings, _options.EmbedOptions, options, inputs=inputs)


def rerank(query: str, documents: Iterable[str], options: _options.RerankOptions) -> UnaryCall[Ranking]:
    return _call("Rerank", read_ranking, _options.RerankOptions, options, query=query, documents=documents)


def tokenize(prompt: Prompt, options: _options.ChatOptions) -> UnaryCall[list[int]]:
    return _call("Tokenize", lambda got: list(got.token_ids), _options.ChatOptions, options, prompt=prompt)


def detokenize(token_ids: Iterable[int], options: _options.DetokenizeOptions) -> UnaryCall[str]:
    return _call("Detokenize", lambda got: got.text, _options.DetokenizeOptions, options, token_ids=token_ids)


def list_models(options: CallOptions) -> UnaryCall[list[inference_pb2.Model]]:
    return _call("ListModels", lambda got: list(got.models), CallOptions, options)


def models_for_session(options: ModelOptions) -> UnaryCall[list[inference_pb2.Model]]:
    return list_models(cast(CallOptions, {key: value for key, value in options.items() if key != "model"}))


def stats(options: CallOptions) -> UnaryCall[list[admin_pb2.ExecutorStats]]:
    return _call("GetStats", lambda got: list(got.executors), CallOptions, options)


def clear_prefix_cache(options: ModelOptions) -> UnaryCall[None]:
    return _call("ClearPrefixCache", _nothing, ModelOptions, options)


def close_session(session_id: str, options: CallOptions) -> UnaryCall[None]:
    return _call("CloseSession", _nothing, CallOptions, options, id=session_id).once()


def derive_adapter(
    base: str, name: str, seeds: Iterable[int], weights: Iterable[float], options: ModelOptions
) -> UnaryCall[None]:
    fields = {"base": base, "name": name, "seeds": seeds, "weights": weights}
    return _call("DeriveAdapter", _nothing, ModelOptions, options, **fields).once()


def check_health(options: CallOptions) -> UnaryCall[None]:
    def read(status: wrappers_pb2.Int32Value) -> None:
        if status.value != _SERVING:
            raise make_error(grpc.StatusCode.UNAVAILABLE, "the service is not serving", "NOT_READY")

    # These two have the wire form of the standard health messages, which spares callers a package.
    request = build_request(empty_pb2.Empty, CallOptions, options)
    return UnaryCall("/grpc.health.v1.Health/Check", request, wrappers_pb2.Int32Value, read, options)
