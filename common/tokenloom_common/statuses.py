"""A RequestError as a gRPC status with an ErrorInfo, and back."""

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenloom_common.failures import RequestError


def to_status(error: RequestError) -> grpc.Status:
    """Clips the texts: they can quote a request, and a client drops a status of over 8 KB."""
    metadata = {key: _clip(value, 200) for key, value in error.metadata.items()}
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain="tokenloom", metadata=metadata)
    status = status_pb2.Status(code=error.code, message=_clip(error.message, 1000))
    status.details.add().Pack(info)
    if (seconds := error.retry_seconds) is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(seconds * 1000))
        status.details.add().Pack(retry)
    converted: grpc.Status = rpc_status.to_status(status)
    return converted


def from_status(error: grpc.aio.AioRpcError) -> RequestError | None:
    """None if gRPC itself failed the call."""
    status, info = rpc_status.from_call(error), error_details_pb2.ErrorInfo()
    if status and any(detail.Unpack(info) for detail in status.details):
        return RequestError(info.reason, status.message, status.code, **info.metadata)
    return None


def _clip(text: str, max_bytes: int) -> str:
    encoded = text.encode(errors="replace")
    return encoded[:max_bytes].decode(errors="ignore") + ("..." if len(encoded) > max_bytes else "")
