from tokenloom.v1 import admin_pb2 as _admin_pb2
from tokenloom.v1 import common_pb2 as _common_pb2
from tokenloom.v1 import inference_pb2 as _inference_pb2
from tokenloom.v1 import session_pb2 as _session_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LinkRequest(_message.Message):
    __slots__ = ("hello", "pixels", "generations", "scorings", "embeddings", "new_sessions", "resumed_sessions", "session_requests", "unlogged_session_ids", "credit_ids", "credits", "abort_ids")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    SCORINGS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    NEW_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    RESUMED_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    SESSION_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    UNLOGGED_SESSION_IDS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_IDS_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    ABORT_IDS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    pixels: _containers.RepeatedScalarFieldContainer[bytes]
    generations: _containers.RepeatedCompositeFieldContainer[Generation]
    scorings: _containers.RepeatedCompositeFieldContainer[Scoring]
    embeddings: _containers.RepeatedCompositeFieldContainer[Embedding]
    new_sessions: _containers.RepeatedCompositeFieldContainer[NewSession]
    resumed_sessions: _containers.RepeatedCompositeFieldContainer[ResumedSession]
    session_requests: _containers.RepeatedCompositeFieldContainer[SessionRequest]
    unlogged_session_ids: _containers.RepeatedScalarFieldContainer[int]
    credit_ids: _containers.RepeatedScalarFieldContainer[int]
    credits: _containers.RepeatedScalarFieldContainer[int]
    abort_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., pixels: _Optional[_Iterable[bytes]] = ..., generations: _Optional[_Iterable[_Union[Generation, _Mapping]]] = ..., scorings: _Optional[_Iterable[_Union[Scoring, _Mapping]]] = ..., embeddings: _Optional[_Iterable[_Union[Embedding, _Mapping]]] = ..., new_sessions: _Optional[_Iterable[_Union[NewSession, _Mapping]]] = ..., resumed_sessions: _Optional[_Iterable[_Union[ResumedSession, _Mapping]]] = ..., session_requests: _Optional[_Iterable[_Union[SessionRequest, _Mapping]]] = ..., unlogged_session_ids: _Optional[_Iterable[int]] = ..., credit_ids: _Optional[_Iterable[int]] = ..., credits: _Optional[_Iterable[int]] = ..., abort_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "config_digest", "token_count", "missing_token_ids", "token_pieces", "special_token_ids")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNT_FIELD_NUMBER: _ClassVar[int]
    MISSING_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_PIECES_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    config_digest: bytes
    token_count: int
    missing_token_ids: _containers.RepeatedScalarFieldContainer[int]
    token_pieces: _containers.RepeatedScalarFieldContainer[bytes]
    special_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, protocol_version: _Optional[int] = ..., config_digest: _Optional[bytes] = ..., token_count: _Optional[int] = ..., missing_token_ids: _Optional[_Iterable[int]] = ..., token_pieces: _Optional[_Iterable[bytes]] = ..., special_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Generation(_message.Message):
    __slots__ = ("request_id", "prompt", "sequences", "sampling", "max_tokens", "min_tokens", "ending_ids", "logprobs", "priority", "cache_scope", "adapter", "grammar", "reasoning", "traceparent", "tenant", "crops")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENDING_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CROPS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt: _containers.RepeatedScalarFieldContainer[int]
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    sampling: _common_pb2.Sampling
    max_tokens: int
    min_tokens: int
    ending_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    priority: _common_pb2.Priority
    cache_scope: bytes
    adapter: _common_pb2.Adapter
    grammar: str
    reasoning: Reasoning
    traceparent: str
    tenant: Tenant
    crops: _containers.RepeatedCompositeFieldContainer[ImageCrop]
    def __init__(self, request_id: _Optional[str] = ..., prompt: _Optional[_Iterable[int]] = ..., sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., sampling: _Optional[_Union[_common_pb2.Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., ending_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ..., priority: _Optional[_Union[_common_pb2.Priority, str]] = ..., cache_scope: _Optional[bytes] = ..., adapter: _Optional[_Union[_common_pb2.Adapter, _Mapping]] = ..., grammar: _Optional[str] = ..., reasoning: _Optional[_Union[Reasoning, _Mapping]] = ..., traceparent: _Optional[str] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ..., crops: _Optional[_Iterable[_Union[ImageCrop, _Mapping]]] = ...) -> None: ...

class ImageCrop(_message.Message):
    __slots__ = ("slot", "tokens", "height", "width", "digest")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tokens: int
    height: int
    width: int
    digest: bytes
    def __init__(self, slot: _Optional[int] = ..., tokens: _Optional[int] = ..., height: _Optional[int] = ..., width: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("name", "weight", "session_pages")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SESSION_PAGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    session_pages: int
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ..., session_pages: _Optional[int] = ...) -> None: ...

class Reasoning(_message.Message):
    __slots__ = ("start_ids", "end_ids", "open", "marker_ids", "max_tokens")
    START_IDS_FIELD_NUMBER: _ClassVar[int]
    END_IDS_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    MARKER_IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    start_ids: _containers.RepeatedScalarFieldContainer[int]
    end_ids: _containers.RepeatedScalarFieldContainer[int]
    open: bool
    marker_ids: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    def __init__(self, start_ids: _Optional[_Iterable[int]] = ..., end_ids: _Optional[_Iterable[int]] = ..., open: bool = ..., marker_ids: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("id", "request_id", "prompt", "continuations", "top_logprobs", "adapter", "priority", "cache_scope", "traceparent", "tenant", "crops")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CONTINUATIONS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CROPS_FIELD_NUMBER: _ClassVar[int]
    id: int
    request_id: str
    prompt: _containers.RepeatedScalarFieldContainer[int]
    continuations: _containers.RepeatedCompositeFieldContainer[_common_pb2.TokenIds]
    top_logprobs: int
    adapter: _common_pb2.Adapter
    priority: _common_pb2.Priority
    cache_scope: bytes
    traceparent: str
    tenant: Tenant
    crops: _containers.RepeatedCompositeFieldContainer[ImageCrop]
    def __init__(self, id: _Optional[int] = ..., request_id: _Optional[str] = ..., prompt: _Optional[_Iterable[int]] = ..., continuations: _Optional[_Iterable[_Union[_common_pb2.TokenIds, _Mapping]]] = ..., top_logprobs: _Optional[int] = ..., adapter: _Optional[_Union[_common_pb2.Adapter, _Mapping]] = ..., priority: _Optional[_Union[_common_pb2.Priority, str]] = ..., cache_scope: _Optional[bytes] = ..., traceparent: _Optional[str] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ..., crops: _Optional[_Iterable[_Union[ImageCrop, _Mapping]]] = ...) -> None: ...

class Embedding(_message.Message):
    __slots__ = ("id", "request_id", "inputs", "pooling", "normalize", "priority", "cache_scope", "traceparent", "tenant", "dimensions", "prefix_lengths", "rerank", "second_segments")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    RERANK_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    request_id: str
    inputs: _containers.RepeatedCompositeFieldContainer[_common_pb2.TokenIds]
    pooling: _inference_pb2.Pooling
    normalize: bool
    priority: _common_pb2.Priority
    cache_scope: bytes
    traceparent: str
    tenant: Tenant
    dimensions: int
    prefix_lengths: _containers.RepeatedScalarFieldContainer[int]
    rerank: bool
    second_segments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., request_id: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_common_pb2.TokenIds, _Mapping]]] = ..., pooling: _Optional[_Union[_inference_pb2.Pooling, str]] = ..., normalize: bool = ..., priority: _Optional[_Union[_common_pb2.Priority, str]] = ..., cache_scope: _Optional[bytes] = ..., traceparent: _Optional[str] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ..., dimensions: _Optional[int] = ..., prefix_lengths: _Optional[_Iterable[int]] = ..., rerank: bool = ..., second_segments: _Optional[_Iterable[int]] = ...) -> None: ...

class NewSession(_message.Message):
    __slots__ = ("id", "name", "tenant")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    tenant: Tenant
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ...) -> None: ...

class SessionRequest(_message.Message):
    __slots__ = ("session_id", "request", "refusal", "serial", "resent", "snapshot_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    RESENT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: int
    request: _session_pb2.OpenRequest
    refusal: _common_pb2.Failure
    serial: int
    resent: Resent
    snapshot_id: bytes
    def __init__(self, session_id: _Optional[int] = ..., request: _Optional[_Union[_session_pb2.OpenRequest, _Mapping]] = ..., refusal: _Optional[_Union[_common_pb2.Failure, _Mapping]] = ..., serial: _Optional[int] = ..., resent: _Optional[_Union[Resent, _Mapping]] = ..., snapshot_id: _Optional[bytes] = ...) -> None: ...

class Resent(_message.Message):
    __slots__ = ("last_id",)
    LAST_ID_FIELD_NUMBER: _ClassVar[int]
    last_id: int
    def __init__(self, last_id: _Optional[int] = ...) -> None: ...

class ResumedSession(_message.Message):
    __slots__ = ("session_id", "last_id", "queues", "answered_ids", "failed_ids", "forgotten_id", "forgotten_failure_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LAST_ID_FIELD_NUMBER: _ClassVar[int]
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_IDS_FIELD_NUMBER: _ClassVar[int]
    FAILED_IDS_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_ID_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FAILURE_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: int
    last_id: int
    queues: _containers.RepeatedCompositeFieldContainer[QueueState]
    answered_ids: _containers.RepeatedScalarFieldContainer[int]
    failed_ids: _containers.RepeatedScalarFieldContainer[int]
    forgotten_id: int
    forgotten_failure_id: int
    def __init__(self, session_id: _Optional[int] = ..., last_id: _Optional[int] = ..., queues: _Optional[_Iterable[_Union[QueueState, _Mapping]]] = ..., answered_ids: _Optional[_Iterable[int]] = ..., failed_ids: _Optional[_Iterable[int]] = ..., forgotten_id: _Optional[int] = ..., forgotten_failure_id: _Optional[int] = ...) -> None: ...

class QueueState(_message.Message):
    __slots__ = ("queue", "drawn", "last_token", "halted_by")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    LAST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    HALTED_BY_FIELD_NUMBER: _ClassVar[int]
    queue: int
    drawn: int
    last_token: int
    halted_by: int
    def __init__(self, queue: _Optional[int] = ..., drawn: _Optional[int] = ..., last_token: _Optional[int] = ..., halted_by: _Optional[int] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("id", "choice", "output", "credit")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    id: int
    choice: int
    output: _containers.RepeatedScalarFieldContainer[int]
    credit: int
    def __init__(self, id: _Optional[int] = ..., choice: _Optional[int] = ..., output: _Optional[_Iterable[int]] = ..., credit: _Optional[int] = ...) -> None: ...

class LinkResponse(_message.Message):
    __slots__ = ("welcome", "step", "draining")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    step: Step
    draining: bool
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., draining: bool = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("protocol_version", "model", "session_limits", "arithmetic", "embedding_size", "reads_images")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SESSION_LIMITS_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_SIZE_FIELD_NUMBER: _ClassVar[int]
    READS_IMAGES_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    model: _inference_pb2.Model
    session_limits: _session_pb2.SessionInfo
    arithmetic: str
    embedding_size: int
    reads_images: bool
    def __init__(self, protocol_version: _Optional[int] = ..., model: _Optional[_Union[_inference_pb2.Model, _Mapping]] = ..., session_limits: _Optional[_Union[_session_pb2.SessionInfo, _Mapping]] = ..., arithmetic: _Optional[str] = ..., embedding_size: _Optional[int] = ..., reads_images: bool = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("started_ids", "cached_tokens", "queue_seconds", "sequence_ids", "token_ids", "scores", "finished_ids", "finish_reasons", "failed_ids", "failures", "answers", "session_responses", "session_ends")
    STARTED_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASONS_FIELD_NUMBER: _ClassVar[int]
    FAILED_IDS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    SESSION_RESPONSES_FIELD_NUMBER: _ClassVar[int]
    SESSION_ENDS_FIELD_NUMBER: _ClassVar[int]
    started_ids: _containers.RepeatedScalarFieldContainer[int]
    cached_tokens: _containers.RepeatedScalarFieldContainer[int]
    queue_seconds: _containers.RepeatedScalarFieldContainer[float]
    sequence_ids: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedCompositeFieldContainer[TokenScores]
    finished_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reasons: _containers.RepeatedScalarFieldContainer[_inference_pb2.FinishReason]
    failed_ids: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[_common_pb2.Failure]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    session_responses: _containers.RepeatedCompositeFieldContainer[SessionResponse]
    session_ends: _containers.RepeatedCompositeFieldContainer[SessionEnd]
    def __init__(self, started_ids: _Optional[_Iterable[int]] = ..., cached_tokens: _Optional[_Iterable[int]] = ..., queue_seconds: _Optional[_Iterable[float]] = ..., sequence_ids: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[_Union[TokenScores, _Mapping]]] = ..., finished_ids: _Optional[_Iterable[int]] = ..., finish_reasons: _Optional[_Iterable[_Union[_inference_pb2.FinishReason, str]]] = ..., failed_ids: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[_common_pb2.Failure, _Mapping]]] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., session_responses: _Optional[_Iterable[_Union[SessionResponse, _Mapping]]] = ..., session_ends: _Optional[_Iterable[_Union[SessionEnd, _Mapping]]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "score", "embed", "failure", "queue_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    EMBED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    score: _inference_pb2.ScoreResponse
    embed: _inference_pb2.EmbedResponse
    failure: _common_pb2.Failure
    queue_seconds: float
    def __init__(self, id: _Optional[int] = ..., score: _Optional[_Union[_inference_pb2.ScoreResponse, _Mapping]] = ..., embed: _Optional[_Union[_inference_pb2.EmbedResponse, _Mapping]] = ..., failure: _Optional[_Union[_common_pb2.Failure, _Mapping]] = ..., queue_seconds: _Optional[float] = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("session_id", "response", "serial", "order", "snapshot_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: int
    response: _session_pb2.OpenResponse
    serial: int
    order: int
    snapshot_id: bytes
    def __init__(self, session_id: _Optional[int] = ..., response: _Optional[_Union[_session_pb2.OpenResponse, _Mapping]] = ..., serial: _Optional[int] = ..., order: _Optional[int] = ..., snapshot_id: _Optional[bytes] = ...) -> None: ...

class SessionEnd(_message.Message):
    __slots__ = ("session_id", "failure")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    session_id: int
    failure: _common_pb2.Failure
    def __init__(self, session_id: _Optional[int] = ..., failure: _Optional[_Union[_common_pb2.Failure, _Mapping]] = ...) -> None: ...

class TokenScores(_message.Message):
    __slots__ = ("entry", "logprob", "top_ids", "top_logprobs")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    entry: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, entry: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("stats", "queue_seconds", "batch_tokens", "step_seconds", "drafted_tokens", "accepted_tokens", "tiers")
    STATS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    stats: _admin_pb2.ExecutorStats
    queue_seconds: Histogram
    batch_tokens: Histogram
    step_seconds: Histogram
    drafted_tokens: int
    accepted_tokens: int
    tiers: _containers.RepeatedCompositeFieldContainer[TierStats]
    def __init__(self, stats: _Optional[_Union[_admin_pb2.ExecutorStats, _Mapping]] = ..., queue_seconds: _Optional[_Union[Histogram, _Mapping]] = ..., batch_tokens: _Optional[_Union[Histogram, _Mapping]] = ..., step_seconds: _Optional[_Union[Histogram, _Mapping]] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[TierStats, _Mapping]]] = ...) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("name", "hits", "read_bytes", "written_bytes", "errors", "dropped_writes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_WRITES_FIELD_NUMBER: _ClassVar[int]
    name: str
    hits: int
    read_bytes: int
    written_bytes: int
    errors: int
    dropped_writes: int
    def __init__(self, name: _Optional[str] = ..., hits: _Optional[int] = ..., read_bytes: _Optional[int] = ..., written_bytes: _Optional[int] = ..., errors: _Optional[int] = ..., dropped_writes: _Optional[int] = ...) -> None: ...

class DiscoverRequest(_message.Message):
    __slots__ = ("snapshot", "tenant")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    snapshot: str
    tenant: str
    def __init__(self, snapshot: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class DiscoverResponse(_message.Message):
    __slots__ = ("adapters", "has_snapshot")
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    HAS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    has_snapshot: bool
    def __init__(self, adapters: _Optional[_Iterable[str]] = ..., has_snapshot: bool = ...) -> None: ...

class Histogram(_message.Message):
    __slots__ = ("upper_bounds", "counts", "sum")
    UPPER_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    upper_bounds: _containers.RepeatedScalarFieldContainer[float]
    counts: _containers.RepeatedScalarFieldContainer[int]
    sum: float
    def __init__(self, upper_bounds: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[int]] = ..., sum: _Optional[float] = ...) -> None: ...

class AdministerRequest(_message.Message):
    __slots__ = ("clear_prefix_cache", "close_session", "derive_adapter")
    CLEAR_PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    CLOSE_SESSION_FIELD_NUMBER: _ClassVar[int]
    DERIVE_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    clear_prefix_cache: _admin_pb2.ClearPrefixCacheRequest
    close_session: _admin_pb2.CloseSessionRequest
    derive_adapter: _admin_pb2.DeriveAdapterRequest
    def __init__(self, clear_prefix_cache: _Optional[_Union[_admin_pb2.ClearPrefixCacheRequest, _Mapping]] = ..., close_session: _Optional[_Union[_admin_pb2.CloseSessionRequest, _Mapping]] = ..., derive_adapter: _Optional[_Union[_admin_pb2.DeriveAdapterRequest, _Mapping]] = ...) -> None: ...

class AdministerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
