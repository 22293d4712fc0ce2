"""The limits on a request's size, and the checks that hold a run of ids to a model."""

from collections.abc import Collection

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import check_ids

MAX_CHOICES = 256
MAX_STOP_IDS = 1024
# Of Embed's inputs and Score's continuations, and of their tokens together.
MAX_INPUTS = 2048
MAX_INPUT_TOKENS = 1 << 20
# In one answer to Score or Generate, alternatives included.
MAX_SCORED_ENTRIES = 1 << 22


def check_fits(count: int, limit: int, model: inference_pb2.Model, field: str) -> None:
    if count > limit:
        length = model.context_length
        message = f"{field} has {count} tokens, and the context of {length} has room for {limit}"
        raise RequestError("CONTEXT_OVERFLOW", message, field=field, tokens=count, context_length=length)


def check_answer_size(work: executor_pb2.Generation, choices: int, model: inference_pb2.Model) -> None:
    """For Generate, which holds all of its answer until the end."""
    tokens = min(work.max_tokens or model.context_length, model.context_length - len(work.prompt))
    entries = choices * tokens * (work.logprobs + 1)
    if work.HasField("logprobs") and entries > MAX_SCORED_ENTRIES:
        raise bad_field(
            "logprobs",
            f"could put {entries} log-probabilities in one answer, and the limit is {MAX_SCORED_ENTRIES}: "
            "lower stopping.max_tokens, or use GenerateStream",
        )


def check_tokens(ids: Collection[int], limit: int, model: inference_pb2.Model, field: str) -> None:
    if not ids:
        raise bad_field(field, "must have at least one token")
    check_fits(len(ids), limit, model, field)
    check_ids(ids, model.vocab_size, field)
