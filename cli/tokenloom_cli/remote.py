"""What the commands that call a running service share."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import typer

import tokenloom
from tokenloom_cli import flags
from tokenloom_common.settings import flag_group

# Control characters but tab and newline, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# HOST:PORT, or one of gRPC's own targets. It would take a URL for a host name, and a lone host for port 443.
_ADDRESS = re.compile(r"(dns|unix|ipv4|ipv6):.+|[^/\s]+:\d{1,5}")
_connection = flag_group("Connection")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Remote:
    address: str = _connection("127.0.0.1:50051", "The service's HOST:PORT.")
    token: str | None = _connection(None, "A token of the frontend's --auth-file.")
    tls: bool = _connection(False, "Use TLS. Any of the next four flags implies it.")
    ca_file: str | None = _connection(None, "The CA to trust, as PEM. Default: the public roots.")
    cert_file: str | None = _connection(None, "This client's certificate, for mutual TLS.")
    key_file: str | None = _connection(None, "That certificate's key.")
    server_name: str | None = _connection(None, "The name in the server's certificate. Default: the host.")

    def client_arguments(self) -> dict[str, Any]:
        given = {
            "ca": self.ca_file,
            "cert": self.cert_file,
            "key": self.key_file,
            "server_name": self.server_name,
        }
        tls = tokenloom.Tls(**given) if self.tls or any(given.values()) else None
        return {"address": self.address, "token": self.token, "tls": tls}


with_remote_flags = flags.with_flags(dataclasses.fields(Remote))


@contextlib.contextmanager
def connect(values: Mapping[str, Any], timeout: float | None = None) -> Iterator["tokenloom.Client"]:
    """A failed call ends the command with one line."""
    remote = Remote(**values)
    if not _ADDRESS.fullmatch(remote.address):
        raise typer.BadParameter(f"--address must be HOST:PORT, not {remote.address!r}.")
    try:
        client = tokenloom.Client(**remote.client_arguments(), timeout=timeout)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    with client:
        try:
            yield client
        except tokenloom.TokenloomError as error:
            print_error(error, remote.address)
            raise typer.Exit(1) from None


def printable(text: str) -> str:
    """Text that can't steer a terminal. It goes by character, so a sequence split over deltas fails too."""
    return _UNSAFE.sub("\ufffd", text.replace("\r", ""))


def print_error(error: "tokenloom.TokenloomError", address: str) -> None:
    line = str(error)
    if isinstance(error, tokenloom.UnavailableError) and not error.reason:
        if error.partial is not None:
            line = f"lost the connection to {address}"
        elif "Connection refused" in line:
            line = f"no service answers at {address}: start one with `tokenloom up`, or pass --address"
        else:
            line = f"can't connect to {address}: check the address and the TLS flags ({error.message})"
    print(f"error: {printable(' '.join(line.split()))}", file=sys.stderr)
