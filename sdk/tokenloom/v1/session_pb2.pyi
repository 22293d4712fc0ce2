from tokenloom.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResourceKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RESOURCE_KIND_UNSPECIFIED: _ClassVar[ResourceKind]
    RESOURCE_KIND_KV_PAGE: _ClassVar[ResourceKind]
    RESOURCE_KIND_EMBEDDING: _ClassVar[ResourceKind]
RESOURCE_KIND_UNSPECIFIED: ResourceKind
RESOURCE_KIND_KV_PAGE: ResourceKind
RESOURCE_KIND_EMBEDDING: ResourceKind

class OpenRequest(_message.Message):
    __slots__ = ("id", "queue", "after", "priority", "start", "allocate", "free", "fork", "forward", "copy_slots", "write_embeddings", "read_embeddings", "export_snapshot", "import_snapshot", "drop_snapshot", "resume_queue")
    ID_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    FORK_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    COPY_SLOTS_FIELD_NUMBER: _ClassVar[int]
    WRITE_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    READ_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    IMPORT_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    DROP_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RESUME_QUEUE_FIELD_NUMBER: _ClassVar[int]
    id: int
    queue: int
    after: _containers.RepeatedScalarFieldContainer[int]
    priority: _common_pb2.Priority
    start: Start
    allocate: Resources
    free: Resources
    fork: Fork
    forward: ForwardPass
    copy_slots: CopySlots
    write_embeddings: WriteEmbeddings
    read_embeddings: Resources
    export_snapshot: ExportSnapshot
    import_snapshot: ImportSnapshot
    drop_snapshot: DropSnapshot
    resume_queue: ResumeQueue
    def __init__(self, id: _Optional[int] = ..., queue: _Optional[int] = ..., after: _Optional[_Iterable[int]] = ..., priority: _Optional[_Union[_common_pb2.Priority, str]] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., allocate: _Optional[_Union[Resources, _Mapping]] = ..., free: _Optional[_Union[Resources, _Mapping]] = ..., fork: _Optional[_Union[Fork, _Mapping]] = ..., forward: _Optional[_Union[ForwardPass, _Mapping]] = ..., copy_slots: _Optional[_Union[CopySlots, _Mapping]] = ..., write_embeddings: _Optional[_Union[WriteEmbeddings, _Mapping]] = ..., read_embeddings: _Optional[_Union[Resources, _Mapping]] = ..., export_snapshot: _Optional[_Union[ExportSnapshot, _Mapping]] = ..., import_snapshot: _Optional[_Union[ImportSnapshot, _Mapping]] = ..., drop_snapshot: _Optional[_Union[DropSnapshot, _Mapping]] = ..., resume_queue: _Optional[_Union[ResumeQueue, _Mapping]] = ...) -> None: ...

class OpenResponse(_message.Message):
    __slots__ = ("id", "failure", "session", "outputs", "embeddings", "snapshot")
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    id: int
    failure: _common_pb2.Failure
    session: SessionInfo
    outputs: _containers.RepeatedCompositeFieldContainer[OutputResult]
    embeddings: _containers.RepeatedCompositeFieldContainer[_common_pb2.FloatVector]
    snapshot: Snapshot
    def __init__(self, id: _Optional[int] = ..., failure: _Optional[_Union[_common_pb2.Failure, _Mapping]] = ..., session: _Optional[_Union[SessionInfo, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[OutputResult, _Mapping]]] = ..., embeddings: _Optional[_Iterable[_Union[_common_pb2.FloatVector, _Mapping]]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("model", "near_snapshot")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NEAR_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    model: str
    near_snapshot: str
    def __init__(self, model: _Optional[str] = ..., near_snapshot: _Optional[str] = ...) -> None: ...

class SessionInfo(_message.Message):
    __slots__ = ("id", "max_pages", "max_in_flight", "idle_timeout_seconds", "snapshot")
    ID_FIELD_NUMBER: _ClassVar[int]
    MAX_PAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    id: str
    max_pages: int
    max_in_flight: int
    idle_timeout_seconds: int
    snapshot: Snapshot
    def __init__(self, id: _Optional[str] = ..., max_pages: _Optional[int] = ..., max_in_flight: _Optional[int] = ..., idle_timeout_seconds: _Optional[int] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ...) -> None: ...

class ResumeQueue(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Resources(_message.Message):
    __slots__ = ("kind", "handles")
    KIND_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    kind: ResourceKind
    handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[ResourceKind, str]] = ..., handles: _Optional[_Iterable[int]] = ...) -> None: ...

class Fork(_message.Message):
    __slots__ = ("source", "handles")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    source: Resources
    handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, source: _Optional[_Union[Resources, _Mapping]] = ..., handles: _Optional[_Iterable[int]] = ...) -> None: ...

class CopySlots(_message.Message):
    __slots__ = ("source_pages", "source_slots", "target_pages", "target_start", "position_shift")
    SOURCE_PAGES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    TARGET_PAGES_FIELD_NUMBER: _ClassVar[int]
    TARGET_START_FIELD_NUMBER: _ClassVar[int]
    POSITION_SHIFT_FIELD_NUMBER: _ClassVar[int]
    source_pages: _containers.RepeatedScalarFieldContainer[int]
    source_slots: _containers.RepeatedScalarFieldContainer[int]
    target_pages: _containers.RepeatedScalarFieldContainer[int]
    target_start: int
    position_shift: int
    def __init__(self, source_pages: _Optional[_Iterable[int]] = ..., source_slots: _Optional[_Iterable[int]] = ..., target_pages: _Optional[_Iterable[int]] = ..., target_start: _Optional[int] = ..., position_shift: _Optional[int] = ...) -> None: ...

class ExportSnapshot(_message.Message):
    __slots__ = ("name", "resources", "ttl_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    resources: Resources
    ttl_seconds: int
    def __init__(self, name: _Optional[str] = ..., resources: _Optional[_Union[Resources, _Mapping]] = ..., ttl_seconds: _Optional[int] = ...) -> None: ...

class ImportSnapshot(_message.Message):
    __slots__ = ("name", "first_handle")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_HANDLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    first_handle: int
    def __init__(self, name: _Optional[str] = ..., first_handle: _Optional[int] = ...) -> None: ...

class DropSnapshot(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("name", "kind", "count", "last_page_len")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LAST_PAGE_LEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: ResourceKind
    count: int
    last_page_len: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[ResourceKind, str]] = ..., count: _Optional[int] = ..., last_page_len: _Optional[int] = ...) -> None: ...

class WriteEmbeddings(_message.Message):
    __slots__ = ("handles", "vectors")
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    vectors: _containers.RepeatedCompositeFieldContainer[_common_pb2.FloatVector]
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., vectors: _Optional[_Iterable[_Union[_common_pb2.FloatVector, _Mapping]]] = ...) -> None: ...

class ForwardPass(_message.Message):
    __slots__ = ("inputs", "positions", "kv_pages", "last_page_len", "mask", "outputs", "adapter")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_FIELD_NUMBER: _ClassVar[int]
    LAST_PAGE_LEN_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    positions: _containers.RepeatedScalarFieldContainer[int]
    kv_pages: _containers.RepeatedScalarFieldContainer[int]
    last_page_len: int
    mask: _containers.RepeatedCompositeFieldContainer[MaskRow]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    adapter: _common_pb2.Adapter
    def __init__(self, inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., positions: _Optional[_Iterable[int]] = ..., kv_pages: _Optional[_Iterable[int]] = ..., last_page_len: _Optional[int] = ..., mask: _Optional[_Iterable[_Union[MaskRow, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., adapter: _Optional[_Union[_common_pb2.Adapter, _Mapping]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("tokens", "embedding", "last_sampled")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    LAST_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    tokens: _common_pb2.TokenIds
    embedding: int
    last_sampled: bool
    def __init__(self, tokens: _Optional[_Union[_common_pb2.TokenIds, _Mapping]] = ..., embedding: _Optional[int] = ..., last_sampled: bool = ...) -> None: ...

class MaskRow(_message.Message):
    __slots__ = ("runs",)
    RUNS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, runs: _Optional[_Iterable[int]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("row", "sample", "distribution", "embedding", "draw_index")
    ROW_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    DRAW_INDEX_FIELD_NUMBER: _ClassVar[int]
    row: int
    sample: _common_pb2.Sampling
    distribution: DistributionSpec
    embedding: int
    draw_index: int
    def __init__(self, row: _Optional[int] = ..., sample: _Optional[_Union[_common_pb2.Sampling, _Mapping]] = ..., distribution: _Optional[_Union[DistributionSpec, _Mapping]] = ..., embedding: _Optional[int] = ..., draw_index: _Optional[int] = ...) -> None: ...

class DistributionSpec(_message.Message):
    __slots__ = ("temperature", "top_k", "token_ids")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class OutputResult(_message.Message):
    __slots__ = ("sample", "distribution")
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    sample: SampledToken
    distribution: Distribution
    def __init__(self, sample: _Optional[_Union[SampledToken, _Mapping]] = ..., distribution: _Optional[_Union[Distribution, _Mapping]] = ...) -> None: ...

class SampledToken(_message.Message):
    __slots__ = ("token_id", "logprob", "seed")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    logprob: float
    seed: int
    def __init__(self, token_id: _Optional[int] = ..., logprob: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Distribution(_message.Message):
    __slots__ = ("token_ids", "logprobs")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
