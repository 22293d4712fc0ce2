"""The ways in which a request can fail, as common.proto lists them."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode
from grpc_status import rpc_status

from tokenloom.v1 import common_pb2

_REASONS = {
    StatusCode.INVALID_ARGUMENT: "BAD_FIELD CONTEXT_OVERFLOW BAD_CONSTRAINT TEMPLATE",
    StatusCode.NOT_FOUND: "MODEL ADAPTER HANDLE SNAPSHOT SESSION",
    StatusCode.FAILED_PRECONDITION: "UNWRITTEN BAD_ADAPTER",
    StatusCode.ABORTED: "QUEUE_HALTED SLOW_READER IDLE CLOSED",
    StatusCode.RESOURCE_EXHAUSTED: "OVERLOADED OUT_OF_PAGES",
    StatusCode.UNAVAILABLE: "NOT_READY DRAINING EXECUTOR_LOST",
    StatusCode.INTERNAL: "MODEL_FAILED NO_PROGRESS FRONTEND_FAILED",
    StatusCode.UNAUTHENTICATED: "BAD_TOKEN",
    StatusCode.PERMISSION_DENIED: "NOT_ADMIN",
}
_USUAL_CODE = {reason: code for code, reasons in _REASONS.items() for reason in reasons.split()}
_CODE_BY_NUMBER = {code.value[0]: code for code in StatusCode}


class RequestError(Exception):
    """Ends one request, and no other. `code` is needed only where the reason doesn't imply it."""

    def __init__(
        self, reason: str, message: str, code: StatusCode | None = None, /, **metadata: object
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.code = code or _USUAL_CODE[reason]
        self.metadata = {key: str(value) for key, value in metadata.items()}

    def to_failure(self) -> common_pb2.Failure:
        return common_pb2.Failure(
            code=self.code.value[0], message=self.message, reason=self.reason, metadata=self.metadata
        )

    @classmethod
    def from_failure(cls, failure: common_pb2.Failure) -> "RequestError":
        return cls(failure.reason, failure.message, _CODE_BY_NUMBER[failure.code], **failure.metadata)

    def to_status(self) -> grpc.Status:
        """Clipped, because a client drops a status of over 8 KB, and messages can quote a request."""
        metadata = {key: _clip(value, 200) for key, value in self.metadata.items()}
        status = status_pb2.Status(code=self.code.value[0], message=_clip(self.message, 1000))
        status.details.add().Pack(
            error_details_pb2.ErrorInfo(reason=self.reason, domain="tokenloom", metadata=metadata)
        )
        converted: grpc.Status = rpc_status.to_status(status)
        return converted

    @classmethod
    def from_trailers(cls, code: StatusCode, trailers: Any) -> "RequestError | None":
        """The inverse of `to_status`. None if gRPC itself failed the call."""
        for key, value in trailers or ():
            if key == "grpc-status-details-bin":
                status, info = status_pb2.Status.FromString(value), error_details_pb2.ErrorInfo()
                if any(detail.Unpack(info) for detail in status.details):
                    return cls(info.reason, status.message, code, **info.metadata)
        return None


def _clip(text: str, max_bytes: int) -> str:
    encoded = text.encode(errors="replace")
    return encoded[:max_bytes].decode(errors="ignore") + ("..." if len(encoded) > max_bytes else "")


def bad_field(field: str, problem: str) -> RequestError:
    """As in bad_field("sampling.top_p", "must be from 0 to 1, not 1.5")."""
    return RequestError("BAD_FIELD", f"{field} {problem}", field=field)
