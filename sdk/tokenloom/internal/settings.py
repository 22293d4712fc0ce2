"""What each service can be told. Every field is a flag, and a TOKENLOOM_ environment variable."""

from dataclasses import dataclass, field
from typing import Any, Literal


def _setting(help: str, *, at_least: float | None = None, at_most: float | None = None, **kwargs: Any) -> Any:
    return field(metadata={"help": help, "at_least": at_least, "at_most": at_most}, **kwargs)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    model: str = _setting("A Hugging Face model's name, or a folder.")
    host: str = _setting("The address to listen on.", default="127.0.0.1")
    log_level: Literal["debug", "info", "warning", "error"] = _setting("The least to log.", default="info")
    log_format: Literal["text", "json"] = _setting("How log lines are written.", default="text")


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(ServiceSettings):
    port: int = _setting("The port to listen on.", default=50051, at_least=1, at_most=65535)
    executor: tuple[str, ...] = _setting(
        "An executor's HOST:PORT. May be repeated.", default=("127.0.0.1:50052",)
    )
    failover_seconds: float = _setting(
        "How long a request whose executor was lost waits for another.", default=30.0, at_least=0
    )
    drain_seconds: float = _setting(
        "How long open calls may go on after SIGTERM or Ctrl-C.", default=20.0, at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class ExecutorSettings(ServiceSettings):
    port: int = _setting("The port to listen on.", default=50052, at_least=1, at_most=65535)
    device: Literal["auto", "cpu", "cuda"] = _setting(
        "Where the model runs. auto takes a GPU if one is usable.", default="auto"
    )
    kernels: Literal["auto", "reference"] = _setting(
        "auto takes the device's own kernels; reference serves with plain torch.", default="auto"
    )
    reproducible: bool = _setting(
        "On CUDA, give a request the same bits whatever else is running. Always so on a CPU.", default=False
    )
    kv_pages: int | None = _setting(
        "The KV cache's size, in pages of 16 tokens. Default: a share of free memory.",
        default=None,
        at_least=1,
    )
    max_batch_tokens: int | None = _setting(
        "The most tokens in one step. Default: 512 on a CPU, 8192 on CUDA.", default=None, at_least=1
    )
    context_length: int | None = _setting(
        "The most tokens of prompt and output together. Default: the model's own.", default=None, at_least=2
    )
    threads: int | None = _setting(
        "Threads for the CPU kernels. Default: the cores that this process may use.", default=None, at_least=1
    )
