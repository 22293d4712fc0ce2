"""What jobs and sessions return to one frontend. Its link turns them into messages after each step."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import session_pb2
from tokenloom_common.failures import RequestError

Ending: TypeAlias = "pb.FinishReason | pb.ScoreResponse | pb.EmbedResponse | RequestError"


class Logprobs(NamedTuple):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class SessionResult(NamedTuple):
    """The fields of the link's SessionResponse."""

    session_id: int
    response: session_pb2.OpenResponse
    serial: int
    order: int
    snapshot_id: bytes


@dataclass
class Results:
    """Work is named by the id that the frontend gave it."""

    # With a sequence's first token: how many of its prompt's tokens were cached.
    started: dict[int, int] = field(default_factory=dict)
    # One entry in each for every new token. Two lists are the cheapest thing to append to.
    sequence_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # By place in `token_ids`.
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    session_responses: list[SessionResult] = field(default_factory=list)
    # Work that isn't aborted ends exactly once.
    ended: dict[int, Ending] = field(default_factory=dict)

    def clear(self) -> None:
        for part in vars(self).values():
            part.clear()
