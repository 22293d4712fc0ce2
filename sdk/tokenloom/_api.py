"""Every public name. The modules that define them are private, so that they can move."""

from tokenloom._async_client import AsyncClient
from tokenloom._callbacks import Action, Continue, Event, Outcome, Stop
from tokenloom._client import Client
from tokenloom._errors import (
    AbortedError,
    AccessDeniedError,
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    MessageTooLargeError,
    NotFoundError,
    OverloadedError,
    QuotaExceededError,
    Retry,
    TokenloomError,
    UnavailableError,
    UnimplementedError,
)
from tokenloom._options import GenerateOptions, Prompt, Schema, Tool
from tokenloom._results import (
    Choice,
    Delta,
    Embeddings,
    FinishReason,
    Generation,
    RankedDocument,
    Ranking,
    Score,
    Scores,
    TokenLogprob,
    ToolCall,
    Usage,
)
from tokenloom._streams import AsyncStream, Stream
from tokenloom._tls import Tls
from tokenloom.sessions import AsyncContext, AsyncSession, Context, Reply, Session

__all__ = [
    "AbortedError", "AccessDeniedError", "Action", "AlreadyExistsError", "AsyncClient", "AsyncContext",
    "AsyncSession", "AsyncStream", "Choice", "Client", "Context", "Continue", "DeadlineExceededError",
    "Delta", "Embeddings", "Event", "FailedPreconditionError", "FinishReason", "GenerateOptions",
    "Generation", "InternalError", "InvalidArgumentError", "MessageTooLargeError", "NotFoundError", "Outcome",
    "OverloadedError", "Prompt", "QuotaExceededError", "RankedDocument", "Ranking", "Reply", "Retry",
    "Schema", "Score", "Scores", "Session", "Stop", "Stream", "Tls", "TokenLogprob", "TokenloomError", "Tool",
    "ToolCall", "UnavailableError", "UnimplementedError", "Usage",
]  # fmt: skip
