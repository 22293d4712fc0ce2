"""What a caller may pass. None always leaves a setting to its default."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from tokenloom.v1 import common_pb2, inference_pb2


class SchemaModel(Protocol):
    """A pydantic model's class, without the need for pydantic."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class MessageModel(Protocol):
    """A message as the openai package returns it."""

    def model_dump(self) -> dict[str, Any]: ...


# Text, token ids, chat messages, or the message itself.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any] | MessageModel] | inference_pb2.Prompt
# A JSON Schema: as a dict, as JSON text or as a pydantic model. It may be in OpenAI's wrapper.
Schema: TypeAlias = Mapping[str, Any] | str | type[SchemaModel]
# A dict of name, description, parameters (a Schema) and strict, or a pydantic model for the first three.
Tool: TypeAlias = Mapping[str, Any] | type[SchemaModel]


class CallOptions(TypedDict, total=False):
    # Seconds for the whole call, with its retries and a stream's last delta.
    timeout: float | None
    # Added to the client's own.
    metadata: Mapping[str, str | bytes] | None
    # In place of the client's own.
    max_retries: int | None


class ModelOptions(CallOptions, total=False):
    model: str | None


class DetokenizeOptions(ModelOptions, total=False):
    keep_special_tokens: bool | None


class ChatOptions(ModelOptions, total=False):
    """These need a prompt that is a list of messages."""

    tools: Sequence[Tool] | None
    # "auto", "none", "required", a tool's name, or OpenAI's object that names one.
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_args: Mapping[str, Any] | None
    continue_last_message: bool | None


class WorkOptions(ModelOptions, total=False):
    priority: Literal["low", "normal", "high"] | None
    cache_salt: str | None
    request_id: str | None


class GenerateOptions(ChatOptions, WorkOptions, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    model_defaults: bool | None

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    max_reasoning_tokens: int | None

    # At most one of these six.
    json_schema: Schema | None
    response_format: Schema | None
    regex: str | None
    lark: str | None
    gbnf: str | None
    one_of: Sequence[str] | None

    n: int | None
    logprobs: int | None
    adapter: str | common_pb2.Adapter | None


class ScoreOptions(ChatOptions, WorkOptions, total=False):
    top_logprobs: int | None
    append_eos: bool | None
    adapter: str | common_pb2.Adapter | None


class EmbedOptions(WorkOptions, total=False):
    pooling: Literal["last", "mean", "first"] | None
    normalize: bool | None
    truncate: bool | None
    dimensions: int | None
    prompt_name: str | None


class RerankOptions(ModelOptions, total=False):
    top_n: int | None
    truncate: bool | None
    priority: Literal["low", "normal", "high"] | None
    request_id: str | None
