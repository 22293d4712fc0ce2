"""Checks of the API's fields that both services make."""

import math
from collections.abc import Callable, Collection

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from tokenloom.v1 import admin_pb2, common_pb2
from tokenloom_common.failures import bad_field

MAX_MESSAGE_BYTES = 32 << 20
MAX_NOISE_SEEDS = 1024
MAX_NAME_LENGTH = 256

_SAMPLING_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("at least 0", lambda value: value >= 0),
    "top_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("above 0", lambda value: value > 0),
}


def check_finite(value: float, field: str) -> None:
    if not math.isfinite(value):
        raise bad_field(field, f"must be a finite number, not {value}")


def check_at_most(value: int, limit: int, field: str) -> None:
    if value > limit:
        raise bad_field(field, f"must be at most {limit}, not {value}")


def check_name(name: str, field: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise bad_field(field, f"must have at most {MAX_NAME_LENGTH} characters, not {len(name)}")


def check_enum(value: int, kind: EnumTypeWrapper, field: str) -> None:
    if value not in kind.values():
        raise bad_field(field, f"must be one of {', '.join(kind.keys())}, not {value}")


def check_ids(ids: Collection[int], vocab_size: int, field: str) -> None:
    highest = max(ids, default=0)
    if highest >= vocab_size:
        raise bad_field(field, f"holds id {highest}, but ids must be below the vocabulary size, {vocab_size}")


def check_sampling(sampling: common_pb2.Sampling, vocab_size: int, field: str = "sampling") -> None:
    for descriptor, value in sampling.ListFields():
        if isinstance(value, float):
            check_finite(value, f"{field}.{descriptor.name}")
        if descriptor.name in _SAMPLING_RANGES:
            allowed, holds = _SAMPLING_RANGES[descriptor.name]
            if not holds(value):
                raise bad_field(f"{field}.{descriptor.name}", f"must be {allowed}, not {value:g}")
    check_ids(sampling.logit_bias, vocab_size, f"{field}.logit_bias")
    for bias in sampling.logit_bias.values():
        check_finite(bias, f"{field}.logit_bias")


def check_adapter(adapter: common_pb2.Adapter, field: str = "adapter") -> None:
    """Whether the name is that of an adapter is for the executor to say."""
    check_name(adapter.name, f"{field}.name")
    check_finite(adapter.noise_scale, f"{field}.noise_scale")
    if adapter.noise_scale and not adapter.HasField("noise_seed"):
        raise bad_field(f"{field}.noise_scale", f"needs {field}.noise_seed")
    if adapter.HasField("noise_seed") and not adapter.name:
        raise bad_field(f"{field}.noise_seed", f"needs {field}.name")


def check_derivation(request: admin_pb2.DeriveAdapterRequest) -> None:
    check_name(request.base, "base")
    check_name(request.name, "name")
    if len(request.seeds) > MAX_NOISE_SEEDS:
        raise bad_field("seeds", f"has {len(request.seeds)} entries, and the limit is {MAX_NOISE_SEEDS}")
    if len(request.weights) != len(request.seeds) or not all(map(math.isfinite, request.weights)):
        raise bad_field("weights", f"must hold a finite number for each of {len(request.seeds)} seeds")
