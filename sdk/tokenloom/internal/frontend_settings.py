"""What a frontend can be told."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.internal.settings import ServerSettings, setting


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(ServerSettings):
    port: int = setting("The port to listen on.", default=50051, at_least=1, at_most=65535)
    executor: tuple[str, ...] = setting(
        "An executor's HOST:PORT, or MODEL=HOST:PORT for one that serves another model. May be repeated. "
        "A name stands for all of its addresses, and is looked up again as they change.",
        default=("127.0.0.1:50052",),
    )
    executor_tls_ca: str | None = setting(
        "Reach executors by TLS, and trust the authorities in this PEM file.", default=None
    )
    executor_tls_cert: str | None = setting("A PEM certificate chain to show to executors.", default=None)
    executor_tls_key: str | None = setting("The PEM private key of --executor-tls-cert.", default=None)
    executor_timeout_seconds: float = setting(
        "An executor that answers no ping for this long is taken to be lost.",
        default=10.0,
        at_least=0.5,
        at_most=3600,
    )
    routing: Literal["prefix", "round-robin"] = setting(
        "prefix prefers the executor that has seen the start of the prompt.", default="prefix"
    )
    failover_seconds: float = setting(
        "How long a request whose executor was lost waits for another.", default=30.0, at_least=0
    )
    max_resubmissions: int = setting(
        "How many lost executors one request may outlive. It may be what kills them.", default=2, at_least=0
    )
    max_requests: int = setting(
        "The most calls and sessions in flight. More are refused at once.", default=512, at_least=1
    )
    slow_reader_seconds: float = setting(
        "A stream whose client takes no message for this long is ended.", default=60.0, at_least=0.1
    )
    auth_file: str | None = setting(
        "A TOML file of tenants' and operators' tokens. Default: no token is needed.", default=None
    )
    metrics_port: int | None = setting(
        "Serve Prometheus metrics over HTTP on this port.", default=None, at_least=1, at_most=65535
    )
    tokenizer: str | None = setting(
        "A hub name or folder, tiktoken:NAME or tiktoken:FILE.json. Default: the model's own.", default=None
    )
    chat_template: str | None = setting("A Jinja file to use in place of the model's template.", default=None)
    tool_format: Literal["auto", "hermes", "llama3", "mistral"] = setting(
        "How the model writes tool calls. auto tells from the chat template.", default="auto"
    )
