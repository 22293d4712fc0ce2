"""gRPC settings that both services must agree on, and binding a port."""

import errno
import ipaddress
import os
import socket

import grpc
import structlog

from tokenloom.internal.settings import ServerSettings
from tokenloom.internal.startup import StartupError
from tokenloom.internal.tls import server_credentials

# Raise this with any change to executor.proto that an older peer would misread.
PROTOCOL_VERSION = 1

MAX_MESSAGE_BYTES = 32 << 20
# The link joins several requests in one message, and a resumed request brings its output along.
MAX_LINK_MESSAGE_BYTES = 8 * MAX_MESSAGE_BYTES

log = structlog.get_logger()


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


def join_address(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_port(host: str, port: int) -> None:
    """Raises StartupError unless the port is free on every address that `host` stands for.

    gRPC's own failure names no cause, and it settles for any one of the addresses.
    """
    failure = f"can't listen on {join_address(host, port)}"
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"{failure}: the host name doesn't resolve") from error
    errors = []
    for family, *_, address in addresses:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            errors.append(error.errno or 0)
    # "localhost" may also name ::1 on a machine without IPv6, and that is no reason to stop.
    if errno.EADDRINUSE in errors:
        raise StartupError(f"{failure}: port {port} is already in use")
    if len(errors) == len(addresses):
        raise StartupError(f"{failure}: {os.strerror(errors[0]).lower()}")


def listen(server: grpc.Server | grpc.aio.Server, settings: ServerSettings, has_tokens: bool = False) -> str:
    """Binds the server, with TLS if the settings ask for it, and returns its address."""
    credentials = server_credentials(settings)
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
