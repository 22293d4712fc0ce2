"""gRPC settings that both services must agree on, and binding a port."""

import errno
import os
import socket

import grpc

from tokenloom.internal.startup import StartupError

# Raise this with any change to executor.proto that an older peer would misread.
PROTOCOL_VERSION = 1

MAX_MESSAGE_BYTES = 32 << 20
# The link joins several requests in one message, and a resumed request brings its output along.
MAX_LINK_MESSAGE_BYTES = 8 * MAX_MESSAGE_BYTES


def server_options(max_message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", max_message_bytes),
        # With port sharing, a second server would silently take half of the connections.
        ("grpc.so_reuseport", 0),
        # Clients behind proxies ping to keep long calls open; by default gRPC hangs up on them.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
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


def listen(server: grpc.Server | grpc.aio.Server, host: str, port: int) -> str:
    """Binds the server and returns its address."""
    check_port(host, port)
    address = join_address(host, port)
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"can't listen on {address}: port {port} is already in use") from error
    return address
