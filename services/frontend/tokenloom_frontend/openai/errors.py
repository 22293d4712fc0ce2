"""A RequestError as OpenAI's status and error body."""

import re
from collections.abc import Callable, Iterable
from http import HTTPStatus

from google.rpc import code_pb2

from tokenloom_common.failures import RequestError
from tokenloom_frontend.openai.bodies import Json

# A pattern for a field's path in the API's messages, and what the path is in a body.
Renaming = tuple[str, str | Callable[[re.Match[str]], str]]

_STATUSES = {
    code_pb2.NOT_FOUND: 404,
    code_pb2.UNAUTHENTICATED: 401,
    code_pb2.PERMISSION_DENIED: 403,
    code_pb2.ABORTED: 408,
    code_pb2.RESOURCE_EXHAUSTED: 429,
    code_pb2.INTERNAL: 500,
    code_pb2.UNKNOWN: 500,
    code_pb2.UNAVAILABLE: 503,
    code_pb2.DEADLINE_EXCEEDED: 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The codes that clients look for. Any other reason is its own code, in lower case.
_CODES = {
    "CONTEXT_OVERFLOW": "context_length_exceeded",
    "MODEL": "model_not_found",
    "ADAPTER": "model_not_found",
    "BAD_TOKEN": "invalid_api_key",
    "QUOTA": "rate_limit_exceeded",
}
# What the core's messages say to gRPC's callers, and what that is here.
_WORDS = {
    "stopping.max_tokens": "max_tokens",
    "use GenerateStream": "set stream",
}
_MAX_MESSAGE_CHARS = 1000


def refusal(status: HTTPStatus, message: str) -> RequestError:
    """For a fault of the HTTP request itself, which gRPC has no code for."""
    return RequestError("BAD_FIELD", message, status=status.value)


def status_of(error: RequestError) -> int:
    return int(error.metadata.get("status") or _STATUSES.get(error.code, 400))


def error_body(error: RequestError) -> Json:
    status, message = status_of(error), error.message[:_MAX_MESSAGE_CHARS]
    for theirs, ours in _WORDS.items():
        message = message.replace(theirs, ours)
    code = HTTPStatus(status).name if "status" in error.metadata else error.reason
    return {
        "error": {
            "message": message,
            "type": "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error"),
            "param": "model" if error.reason == "ADAPTER" else error.metadata.get("field"),
            "code": _CODES.get(code, code.lower()),
        }
    }


def rename_field(error: RequestError, renamings: Iterable[Renaming]) -> None:
    """Makes the error name its field as the body does. Each renaming works on what the last one left."""
    theirs = ours = error.metadata.get("field")
    if theirs is None or ours is None:
        return
    for pattern, replacement in renamings:
        ours = re.sub(pattern, replacement, ours)
    error.metadata["field"] = ours
    if error.message.startswith(theirs):
        error.message = ours + error.message.removeprefix(theirs)
