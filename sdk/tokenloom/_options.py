"""What a caller may pass. None always leaves a setting to its default."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from tokenloom.v1 import common_pb2, inference_pb2


class SchemaModel(Protocol):
    """A pydantic model's class, without the need for pydantic."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


# Text, token ids, chat messages, or the message itself.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]] | inference_pb2.Prompt
# A JSON Schema: as a dict, as JSON text or as a pydantic model.
Schema: TypeAlias = Mapping[str, Any] | str | type[SchemaModel]
# A dict of name, description and parameters (a Schema), or a pydantic model that gives all three.
Tool: TypeAlias = Mapping[str, Any] | type[SchemaModel]


class CallOptions(TypedDict, total=False):
    # Seconds for the whole call, a stream's last delta included.
    timeout: float | None
    # Added to the client's own.
    metadata: Mapping[str, str | bytes] | None


class ModelOptions(CallOptions, total=False):
    model: str | None


class DetokenizeOptions(ModelOptions, total=False):
    keep_special_tokens: bool | None


class ChatOptions(ModelOptions, total=False):
    """These need a prompt that is a list of messages."""

    tools: Sequence[Tool] | None
    # "auto", "none", "required" or a tool's name.
    tool_choice: str | None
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

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None

    # At most one of these five.
    json_schema: Schema | None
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
    pooling: Literal["last", "mean"] | None
    normalize: bool | None
