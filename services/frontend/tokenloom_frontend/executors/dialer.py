"""Makes channels to executors."""

import grpc

from tokenloom_common import executor_pb2
from tokenloom_common.settings import FrontendSettings
from tokenloom_common.tls import ExecutorCertificates
from tokenloom_common.transport import PROTOCOL_VERSION, keepalive_options
from tokenloom_frontend.text.model import TextModel

# Steps that we are too busy to read then wait at the executor, which joins them, and not in gRPC's buffer.
_NARROW_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2048)]


class Dialer:
    """What all links to one model's executors have in common."""

    def __init__(
        self, settings: FrontendSettings, text: TextModel, certificates: ExecutorCertificates
    ) -> None:
        hello = executor_pb2.Hello(
            protocol_version=PROTOCOL_VERSION,
            config_digest=text.config_digest,
            token_count=len(text.pieces),
            missing_token_ids=text.missing_ids,
        )
        self.bulk_hello = executor_pb2.LinkRequest(hello=hello).SerializeToString()
        hello.token_pieces.extend(text.pieces)
        hello.special_token_ids.extend(text.special_ids)
        self.tokens_hello = executor_pb2.LinkRequest(hello=hello).SerializeToString()
        self.certificates = certificates
        self._options: list[tuple[str, int | str]] = [
            # An answer's size is limited where it is asked for. A limit here would end everyone's link.
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            # Each channel gets a connection of its own.
            ("grpc.use_local_subchannel_pool", 1),
            *keepalive_options(settings.executor_timeout_seconds),
        ]

    def dial(self, address: str, name: str, for_tokens: bool) -> grpc.aio.Channel:
        """The executor's certificate must be for `name`, the HOST:PORT that led to `address`."""
        options = [*self._options, *(_NARROW_WINDOW if for_tokens else ())]
        if self.certificates.credentials is None:
            return grpc.aio.insecure_channel(address, options)
        options.append(("grpc.ssl_target_name_override", name))
        return grpc.aio.secure_channel(address, self.certificates.credentials, options)
