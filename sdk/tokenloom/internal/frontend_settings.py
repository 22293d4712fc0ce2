"""What a frontend can be told."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.internal.settings import ServiceSettings, setting


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(ServiceSettings):
    port: int = setting("The port to listen on.", default=50051, at_least=1, at_most=65535)
    executor: tuple[str, ...] = setting(
        "An executor's HOST:PORT. May be repeated.", default=("127.0.0.1:50052",)
    )
    failover_seconds: float = setting(
        "How long a request whose executor was lost waits for another.", default=30.0, at_least=0
    )
    tokenizer: str | None = setting(
        "A hub name or folder, tiktoken:NAME or tiktoken:FILE.json. Default: the model's own.", default=None
    )
    chat_template: str | None = setting("A Jinja file to use in place of the model's template.", default=None)
    tool_format: Literal["auto", "hermes", "llama3", "mistral"] = setting(
        "How the model writes tool calls. auto tells from the chat template.", default="auto"
    )
