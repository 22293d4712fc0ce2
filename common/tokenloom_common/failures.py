"""The two kinds of error: one stops a service from starting, and the other ends one request."""

from google.rpc import code_pb2

from tokenloom.v1.common_pb2 import Failure

# As common.proto lists them.
_REASONS = {
    code_pb2.INVALID_ARGUMENT: "BAD_FIELD CONTEXT_OVERFLOW BAD_CONSTRAINT TEMPLATE",
    code_pb2.NOT_FOUND: "MODEL ADAPTER HANDLE SNAPSHOT SESSION",
    code_pb2.FAILED_PRECONDITION: "UNWRITTEN BAD_ADAPTER UNSUPPORTED",
    code_pb2.ABORTED: "QUEUE_HALTED SLOW_READER IDLE CLOSED",
    code_pb2.RESOURCE_EXHAUSTED: "OVERLOADED OUT_OF_PAGES QUOTA",
    code_pb2.UNAVAILABLE: "NOT_READY DRAINING EXECUTOR_LOST",
    code_pb2.INTERNAL: "MODEL_FAILED NO_PROGRESS FRONTEND_FAILED",
    code_pb2.UNAUTHENTICATED: "BAD_TOKEN",
    code_pb2.PERMISSION_DENIED: "NOT_ADMIN NOT_ALLOWED",
}
_USUAL_CODE = {reason: code for code, reasons in _REASONS.items() for reason in reasons.split()}


class StartupError(Exception):
    """A cause that the operator can mend. The command prints its message as one line and exits with 1."""


class RequestError(Exception):
    """Ends one request, and no other. `code`, a google.rpc.Code, is needed only if it isn't the usual one."""

    def __init__(self, reason: str, message: str, code: int | None = None, /, **metadata: object) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.code = code or _USUAL_CODE[reason]
        self.metadata = {key: str(value) for key, value in metadata.items()}

    @property
    def retry_seconds(self) -> float | None:
        """How long the caller should wait before trying again, where that is known."""
        return float(self.metadata["retry_seconds"]) if "retry_seconds" in self.metadata else None

    def to_failure(self) -> Failure:
        return Failure(code=self.code, message=self.message, reason=self.reason, metadata=self.metadata)

    @classmethod
    def from_failure(cls, failure: Failure) -> "RequestError":
        return cls(failure.reason, failure.message, failure.code, **failure.metadata)


def bad_field(field: str, problem: str) -> RequestError:
    """As in bad_field("sampling.top_p", "must be from 0 to 1, not 1.5")."""
    return RequestError("BAD_FIELD", f"{field} {problem}", field=field)
