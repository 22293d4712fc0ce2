"""Addresses, and whether a port is free."""

import errno
import os
import socket

from tokenloom_common.failures import StartupError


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
