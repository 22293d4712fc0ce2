"""The sampling settings that a checkpoint recommends."""

import contextlib
from typing import Any

from tokenloom.v1 import common_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import check_sampling
from tokenloom_common.model_files import ModelFiles

_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def recommended_sampling(files: ModelFiles) -> common_pb2.Sampling:
    """From generation_config.json, or a GGUF file's general.sampling keys."""
    values: dict[str, Any]
    if files.gguf:
        values = {
            name: files.gguf.metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()
        }
    else:
        config = files.read_json("generation_config.json") or {}
        values = {name: config.get(name) for name in (*_GGUF_KEYS, "presence_penalty", "frequency_penalty")}
        if config.get("do_sample") is False:
            values["temperature"] = 0
    recommended = common_pb2.Sampling()
    for name, value in values.items():
        # A value that a request could not set, such as a top_k of -1 for "off", is left out.
        with contextlib.suppress(TypeError, ValueError, RequestError):
            check_sampling(setting := common_pb2.Sampling(**{name: value}), vocab_size=1)
            recommended.MergeFrom(setting)
    return recommended


def with_defaults(asked: common_pb2.Sampling, recommended: common_pb2.Sampling) -> common_pb2.Sampling:
    if not asked.model_defaults:
        return asked
    merged = common_pb2.Sampling()
    merged.MergeFrom(recommended)
    merged.MergeFrom(asked)
    merged.model_defaults = False
    return merged
