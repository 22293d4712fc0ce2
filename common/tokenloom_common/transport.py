"""gRPC settings that both services must agree on, and binding a port."""

import ipaddress
import socket

import grpc
import structlog

import tokenloom
from tokenloom_common.failures import StartupError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES
from tokenloom_common.ports import check_port, join_address
from tokenloom_common.settings import ServerSettings
from tokenloom_common.tls import ServerCertificates

# Raise this with any change to executor.proto that an older peer would misread.
PROTOCOL_VERSION = 4

# The link joins several requests in one message, and a resumed request brings its output along.
MAX_LINK_MESSAGE_BYTES = 8 * MAX_MESSAGE_BYTES

log = structlog.get_logger()


def protocol_mismatch(frontend: int, executor: int) -> str:
    return (
        f"the frontend speaks protocol {frontend}, and the executor {executor}: they are of different "
        f"releases, and Tokenloom {tokenloom.__version__} speaks only {PROTOCOL_VERSION}"
    )


def server_options(max_message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_message_bytes),
        # With port sharing, a second server would silently take half of the connections.
        ("grpc.so_reuseport", 0),
        # Clients behind proxies ping to keep long calls open; by default gRPC hangs up on them.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        # A caller whose machine has vanished closes nothing, and its work must still be dropped.
        *keepalive_options(60),
    ]


def keepalive_options(seconds: float) -> list[tuple[str, int]]:
    """Closes a connection whose peer has been silent for this long, in spite of a ping."""
    return [
        ("grpc.keepalive_time_ms", int(seconds * 250)),
        ("grpc.keepalive_timeout_ms", int(seconds * 750)),
        # Newer versions of gRPC time a keepalive ping by this one.
        ("grpc.http2.ping_timeout_ms", int(seconds * 750)),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def listen(
    server: grpc.Server | grpc.aio.Server,
    settings: ServerSettings,
    certificates: ServerCertificates,
    has_tokens: bool = False,
) -> str:
    """Binds the server, with TLS if the settings ask for it, and returns its address."""
    credentials = certificates.credentials
    check_port(settings.host, settings.port)
    address = join_address(settings.host, settings.port)
    try:
        if credentials is None:
            server.add_insecure_port(address)
        else:
            server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise StartupError(f"can't listen on {address}: port {settings.port} is already in use") from error
    if not _is_loopback(settings.host):
        if not (has_tokens or settings.tls_client_ca):
            log.warning("listening beyond loopback with no protection: anyone may call", address=address)
        elif credentials is None:
            log.warning("tokens and prompts cross the network in the clear: set --tls-cert", address=address)
    return address


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
