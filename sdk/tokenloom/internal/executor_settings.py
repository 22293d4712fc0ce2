"""What an executor can be told."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.internal.settings import ServerSettings, setting


@dataclass(frozen=True, kw_only=True)
class ExecutorSettings(ServerSettings):
    port: int = setting("The port to listen on.", default=50052, at_least=1, at_most=65535)
    device: Literal["auto", "cpu", "cuda"] = setting(
        "Where the model runs. auto takes a GPU if one is usable.", default="auto"
    )
    kernels: Literal["auto", "reference"] = setting(
        "auto takes the device's own kernels; reference serves with plain torch.", default="auto"
    )
    reproducible: bool = setting(
        "On CUDA, give a request the same bits whatever else is running. Always so on a CPU.", default=False
    )
    kv_pages: int | None = setting(
        "The KV cache's size, in pages of 16 tokens. Default: a share of free memory.",
        default=None,
        at_least=1,
    )
    max_batch_tokens: int | None = setting(
        "The most tokens in one step. Default: 512 on a CPU, 8192 on CUDA.", default=None, at_least=1
    )
    context_length: int | None = setting(
        "The most tokens of prompt and output together. Default: the model's own.", default=None, at_least=2
    )
    threads: int | None = setting(
        "Threads for the CPU kernels. Default: the cores that this process may use.", default=None, at_least=1
    )
    quantize: Literal["none", "q8_0", "q4_0"] = setting(
        "Quantize a safetensors checkpoint as it loads.", default="none"
    )
    adapter_dir: str | None = setting("A folder of PEFT LoRA folders, loaded on first use.", default=None)
    adapter_megabytes: int = setting("Memory for loaded adapters.", default=256, at_least=1)
    tensor_parallel: int = setting(
        "Shard the model over this many GPUs, or CPU processes.", default=1, at_least=1, at_most=64
    )
    speculate: str | None = setting(
        "Draft tokens from the request's own text (ngram) or with a smaller model (its name).", default=None
    )
    policy: Literal["latency", "balanced", "throughput"] = setting(
        "How much prefill may share a step with decoding.", default="balanced"
    )
    session_share: float = setting(
        "The share of KV pages that sessions and snapshots may hold.", default=0.5, at_least=0, at_most=0.9
    )
    session_idle_seconds: int = setting(
        "A session that sends nothing for this long is ended.", default=300, at_least=1, at_most=2**31
    )
    snapshot_seconds: int = setting(
        "The longest that a snapshot may live.", default=3600, at_least=1, at_most=2**31
    )
    step_timeout_seconds: float = setting(
        "A step that takes longer is taken to have hung, and the executor exits.", default=120.0, at_least=1
    )
