"""A client's TLS settings."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files. Without `ca`, the public roots are trusted. `cert` and `key` are for mutual TLS."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    # The name that the server's certificate must have, if it isn't the address's host.
    server_name: str | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        # gRPC aborts the process when it has only one of the two.
        if (self.cert is None) != (self.key is None):
            raise ValueError("mutual TLS needs both a certificate and its key")
        return grpc.ssl_channel_credentials(_read_pem(self.ca), _read_pem(self.key), _read_pem(self.cert))


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if "-----BEGIN" not in text:
        raise ValueError(f"{path} is not a PEM file")
    return text.encode()
