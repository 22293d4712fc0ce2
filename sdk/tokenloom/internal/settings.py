"""What both services can be told. Every field is a flag, and a TOKENLOOM_ environment variable."""

from dataclasses import dataclass, field
from typing import Any, Literal


def setting(help: str, *, at_least: float | None = None, at_most: float | None = None, **kwargs: Any) -> Any:
    return field(metadata={"help": help, "at_least": at_least, "at_most": at_most}, **kwargs)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    model: str = setting("A Hugging Face model's name, a folder or a .gguf file.")
    host: str = setting("The address to listen on.", default="127.0.0.1")
    log_level: Literal["debug", "info", "warning", "error"] = setting("The least to log.", default="info")
    log_format: Literal["text", "json"] = setting("How log lines are written.", default="text")
    random_weights: bool = setting(
        "For benchmarks: seeded weights and a synthetic tokenizer, from config.json alone.", default=False
    )
    drain_seconds: float = setting(
        "How long open calls may go on after SIGTERM or Ctrl-C.", default=20.0, at_least=0
    )
    otlp_endpoint: str | None = setting(
        "Send traces to this OpenTelemetry collector's gRPC port, as in http://localhost:4317.", default=None
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ServiceSettings):
    """What concerns one listening port. Under `tokenloom up`, that is the frontend's."""

    port: int
    tls_cert: str | None = setting("Serve TLS with this PEM certificate chain.", default=None)
    tls_key: str | None = setting("The PEM private key of --tls-cert.", default=None)
    tls_client_ca: str | None = setting(
        "Mutual TLS: admit only callers with a certificate from an authority in this PEM file.", default=None
    )
