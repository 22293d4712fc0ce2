"""The ways in which a request can fail, as common.proto lists them."""

from grpc import StatusCode

from tokenloom.v1 import common_pb2

_REASONS = {
    StatusCode.INVALID_ARGUMENT: "BAD_FIELD CONTEXT_OVERFLOW BAD_CONSTRAINT TEMPLATE",
    StatusCode.NOT_FOUND: "MODEL ADAPTER HANDLE SNAPSHOT SESSION",
    StatusCode.FAILED_PRECONDITION: "UNWRITTEN BAD_ADAPTER",
    StatusCode.ABORTED: "QUEUE_HALTED SLOW_READER IDLE CLOSED",
    StatusCode.RESOURCE_EXHAUSTED: "OVERLOADED OUT_OF_PAGES",
    StatusCode.UNAVAILABLE: "NOT_READY DRAINING EXECUTOR_LOST",
    StatusCode.INTERNAL: "MODEL_FAILED NO_PROGRESS",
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


def bad_field(field: str, problem: str) -> RequestError:
    """As in bad_field("sampling.top_p", "must be from 0 to 1, not 1.5")."""
    return RequestError("BAD_FIELD", f"{field} {problem}", field=field)
