"""What the services can be told. Every field is a flag and a TOKENLOOM_ environment variable."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any, Literal


def flag_group(title: str) -> Callable[..., Any]:
    """Declares the fields that `--help` lists under `title`. `min` and `max` bound a number."""

    def declare(default: object, help: str, **bounds: float) -> Any:
        return field(default=default, metadata={"rich_help_panel": title, "help": help, **bounds})

    return declare


_model, _network, _access = flag_group("Model"), flag_group("Network"), flag_group("TLS and access")
_device, _batching = flag_group("Device and memory"), flag_group("Batching")
_sessions, _executors = flag_group("Sessions"), flag_group("Executors and failover")
_tiers, _operation = flag_group("Cache tiers"), flag_group("Limits and monitoring")


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    model: str = _model(
        MISSING, "A folder, a .gguf file, or on the hub ORG/REPO, ORG/REPO:Q4_K_M or ORG/REPO/FILE.gguf."
    )
    revision: str | None = _model(None, "The hub model's branch, tag or commit. Default: main.")
    random_weights: bool = _model(False, "For benchmarks: make up the weights and the tokenizer.")
    text_only: bool = _model(False, "Leave out the model's vision tower, and refuse images.")
    log_level: Literal["debug", "info", "warning", "error"] = _operation("info", "The least to log.")
    log_format: Literal["text", "json"] = _operation("text", "How log lines are written.")
    drain_seconds: float = _operation(20.0, "How long open calls may go on after SIGTERM or Ctrl-C.", min=0)
    otlp_endpoint: str | None = _operation(
        None, "Send traces to this OpenTelemetry collector's gRPC port, as in http://localhost:4317."
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ServiceSettings):
    """Adds what concerns one listening port. Under `tokenloom up`, that is the frontend's."""

    host: str = _network("127.0.0.1", "The address to listen on.")
    port: int
    tls_cert: str | None = _access(None, "Serve TLS with this PEM certificate chain.")
    tls_key: str | None = _access(None, "The PEM private key of --tls-cert.")
    tls_client_ca: str | None = _access(None, "Require a client certificate from a CA in this PEM file.")


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(ServerSettings):
    port: int = _network(50051, "The port to listen on.", min=1, max=65535)
    http_port: int | None = _network(None, "Also serve OpenAI's HTTP API on this port.", min=1, max=65535)
    served_model_name: str | None = _model(None, "What callers name --model by. Default: as it is given.")
    executor: Sequence[str] = _executors(
        ("127.0.0.1:50052",),
        "An executor's HOST:PORT, or MODEL=HOST:PORT for one that serves another model. May be repeated. "
        "A name stands for all of its addresses, and is looked up again as they change.",
    )
    executor_tls_ca: str | None = _access(None, "Reach executors by TLS, trusting this PEM file's CAs.")
    executor_tls_cert: str | None = _access(None, "A PEM certificate chain to show to executors.")
    executor_tls_key: str | None = _access(None, "The PEM private key of --executor-tls-cert.")
    executor_timeout_seconds: float = _executors(
        10.0, "An executor that answers no ping for this long is taken to be lost.", min=0.5, max=3600
    )
    routing: Literal["prefix", "round-robin"] = _executors(
        "prefix", "prefix prefers the executor that has seen the start of the prompt."
    )
    failover_seconds: float = _executors(30.0, "How long a request waits after losing its executor.", min=0)
    max_resubmissions: int = _executors(2, "How many lost executors one request may outlive.", min=0)
    session_log_megabytes: float = _executors(
        16.0, "A session can move to another executor while its log is within this size.", min=0, max=128
    )
    max_requests: int = _operation(512, "The most calls and sessions in flight. More are refused.", min=1)
    slow_reader_seconds: float = _operation(60.0, "A stream that isn't read for this long ends.", min=0.1)
    auth_file: str | None = _access(None, "A TOML file of tenants' and operators' tokens. Default: open.")
    allow_origin: Sequence[str] = _access(
        ("http://localhost:*", "http://127.0.0.1:*"),
        "An origin whose web pages may call --http-port, with * for any text. May be repeated.",
    )
    metrics_port: int | None = _operation(None, "Serve Prometheus metrics on this port.", min=1, max=65535)
    tokenizer: str | None = _model(
        None, "A hub name or folder, tiktoken:NAME or tiktoken:FILE.json. Default: the model's own."
    )
    chat_template: str | None = _model(None, "A Jinja file to use in place of the model's template.")
    image_size: int | None = _model(
        None,
        "Scale images to at most this many pixels a side, for fewer tokens. Default: the model's own.",
        min=1,
    )
    tool_format: Literal["auto", "hermes", "llama3", "mistral"] = _model(
        "auto", "How the model writes tool calls. auto tells from the chat template."
    )


@dataclass(frozen=True, kw_only=True)
class ExecutorSettings(ServerSettings):
    port: int = _network(50052, "The port to listen on.", min=1, max=65535)
    context_length: int | None = _model(None, "Serve a shorter context than the model's own.", min=2)
    quantize: Literal["none", "q8_0", "q4_0", "fp8"] = _model("none", "Quantize float weights as they load.")
    adapter_dir: str | None = _model(None, "A folder of PEFT LoRA folders, loaded on first use.")
    device: Literal["auto", "cpu", "cuda"] = _device("auto", "auto takes a GPU if one is usable.")
    kernels: Literal["auto", "reference"] = _device("auto", "reference serves with plain torch.")
    reproducible: bool = _device(False, "Give the same bits in any batch on CUDA, as a CPU always does.")
    fast_products: bool = _device(
        False,
        "Round products' inputs where that is faster: on a CPU as llama.cpp does, on CUDA for FP8 weights.",
    )
    kv_pages: int | None = _device(
        None, "The KV cache's size, in pages of 16 tokens. Default: a share of free memory.", min=1
    )
    fp8_kv_cache: bool = _device(False, "On CUDA, keep KV in 8 bits: twice the tokens, and less accurate.")
    recurrent_states: int | None = _device(
        None,
        "States of a hybrid model, for running requests and checkpoints. Default: as much memory as KV.",
        min=4,
    )
    threads: int | None = _device(None, "Threads for the CPU kernels. Default: the usable cores.", min=1)
    adapter_megabytes: int = _device(256, "Memory for loaded adapters.", min=1)
    image_cache_megabytes: int = _device(512, "Memory for the vision tower's work and cached output.", min=1)
    tensor_parallel: int = _device(1, "Shard the model over this many GPUs, or CPU processes.", min=1, max=64)
    kv_host_megabytes: int | None = _tiers(
        None, "Host memory that keeps KV behind the pool. Default: none, or a buffer for --kv-store.", min=1
    )
    kv_store: str | None = _tiers(
        None, "Keep KV beyond this process: a folder, valkey://HOST:PORT, or valkeys://HOST:PORT for TLS."
    )
    kv_store_megabytes: int = _tiers(10_000, "A folder drops its least recently used KV above this.", min=1)
    kv_store_password_file: str | None = _tiers(None, "A file that holds Valkey's password.")
    kv_store_tls_ca: str | None = _tiers(
        None, "Trust this PEM file's CAs for valkeys://, beside the system's."
    )
    kv_store_timeout_seconds: float = _tiers(
        1.0, "A lookup in the store, or a read of 16 MB, is a miss if it takes longer.", min=0.01, max=60
    )
    max_batch_tokens: int | None = _batching(
        None, "The most tokens in one step. Default: 512 on a CPU, 8192 on CUDA.", min=1
    )
    speculate: str | None = _batching(None, "How to draft tokens: ngram, or a smaller model's name.")
    policy: Literal["latency", "balanced", "throughput"] = _batching(
        "balanced", "How much prefill may share a step with decoding."
    )
    session_share: float = _sessions(0.5, "The share of KV pages that sessions may hold.", min=0, max=0.9)
    session_idle_seconds: int = _sessions(300, "A session that is silent this long ends.", min=1, max=2**31)
    session_park_seconds: float = _sessions(
        2.0, "With --kv-store, a session that is silent this long gives its pages back.", min=0.01
    )
    snapshot_seconds: int = _sessions(3600, "The longest that a snapshot may live.", min=1, max=2**31)
    step_timeout_seconds: float = _operation(120.0, "If a step takes longer, the executor exits.", min=1)
