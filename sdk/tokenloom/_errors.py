"""A failed call, as an exception of its kind."""

import contextlib
import enum
from collections.abc import Mapping
from typing import Any, ClassVar

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tokenloom._results import Generation
from tokenloom.v1 import common_pb2


class Retry(enum.Enum):
    """Whether sending the same request again can help."""

    NO = "no"
    YES = "yes"
    # After backing off: the server is full.
    LATER = "later"
    # The request itself may be the cause, so try a few times at most.
    MAYBE = "maybe"


class TokenloomError(Exception):
    """`reason` and `metadata` are for programs, and are empty when gRPC itself failed the call.

    `partial` is what a generation had produced by then, if it had started. `request_id` finds the call in the
    server's log. `retry_after` is the seconds that the server asks for before another attempt, if it says.
    """

    retry: ClassVar[Retry] = Retry.NO

    def __init__(
        self,
        message: str,
        *,
        code: grpc.StatusCode = grpc.StatusCode.UNKNOWN,
        reason: str = "",
        metadata: Mapping[str, str] | None = None,
        partial: Generation | None = None,
        request_id: str = "",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.reason = reason
        self.metadata = dict(metadata or {})
        self.partial = partial
        self.request_id = request_id
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.reason or self.code.name}: {self.message}"


class InvalidArgumentError(TokenloomError):
    """The message names the field and the limit."""


class NotFoundError(TokenloomError):
    """No such model, adapter, handle or snapshot."""


class AlreadyExistsError(TokenloomError):
    """The name is taken."""


class FailedPreconditionError(TokenloomError):
    """What the request names isn't in a state to be used, or the model can't do what is asked."""


class AbortedError(TokenloomError):
    """The server gave up on this caller, for instance because it stopped reading."""


class AccessDeniedError(TokenloomError):
    """The credentials are missing, wrong or not enough."""


class UnimplementedError(TokenloomError):
    """This server lacks the RPC or a feature that the request uses."""


class MessageTooLargeError(TokenloomError):
    """Over the model's `limits.max_message_bytes`."""


class DeadlineExceededError(TokenloomError):
    """The call's `timeout` ran out."""


class OverloadedError(TokenloomError):
    """The server has no room now."""

    retry = Retry.LATER


class QuotaExceededError(OverloadedError):
    """The tenant has used up one of its quotas."""


class UnavailableError(TokenloomError):
    """The server is out of reach, starting or stopping, or has lost its executor."""

    retry = Retry.YES


class InternalError(TokenloomError):
    """The server or the model failed."""

    retry = Retry.MAYBE


_KINDS: dict[grpc.StatusCode, type[TokenloomError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExistsError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.ABORTED: AbortedError,
    grpc.StatusCode.UNAUTHENTICATED: AccessDeniedError,
    grpc.StatusCode.PERMISSION_DENIED: AccessDeniedError,
    grpc.StatusCode.UNIMPLEMENTED: UnimplementedError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.INTERNAL: InternalError,
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def make_error(
    code: grpc.StatusCode,
    message: str,
    reason: str = "",
    metadata: Mapping[str, str] | None = None,
    partial: Generation | None = None,
) -> TokenloomError:
    kind = _KINDS.get(code, TokenloomError)
    # The server's own refusals carry a reason. This one is gRPC's, and would never pass.
    if kind is OverloadedError and not reason:
        kind = MessageTooLargeError
    elif kind is OverloadedError and reason == "QUOTA":
        kind = QuotaExceededError
    error = kind(message, code=code, reason=reason, metadata=metadata, partial=partial)
    error.request_id = error.metadata.pop("request_id", partial.request_id if partial else "")
    # A failure inside a message has no RetryInfo.
    with contextlib.suppress(KeyError, ValueError):
        error.retry_after = float(error.metadata["retry_seconds"])
    return error


def client_closed(partial: Generation | None = None) -> TokenloomError:
    return make_error(grpc.StatusCode.CANCELLED, "the client was closed", partial=partial)


def from_failure(failure: common_pb2.Failure, partial: Generation | None) -> TokenloomError:
    code = _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)
    return make_error(code, failure.message, failure.reason, failure.metadata, partial)


def from_rpc_error(error: grpc.RpcError, partial: Generation | None = None) -> TokenloomError:
    # The errors of both gRPC APIs have a call's methods, but no common type says so.
    call: Any = error
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    # Details that a proxy mangled must not hide the failure itself.
    with contextlib.suppress(ValueError, DecodeError):
        status = rpc_status.from_call(call)
        for detail in status.details if status else ():
            detail.Unpack(retry if detail.Is(retry.DESCRIPTOR) else info)
    failure = make_error(call.code(), call.details() or "", info.reason, info.metadata, partial)
    if retry.HasField("retry_delay"):
        failure.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
    return failure
