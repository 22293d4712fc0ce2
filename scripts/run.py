"""`make run`: serves MODEL, streams one answer once it is ready, and goes on until Ctrl-C."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import tokenloom
from tokenloom_cli.remote import print_error, printable
from tokenloom_common.children import start_child
from tokenloom_common.failures import StartupError
from tokenloom_common.ports import check_port

QUESTION = "What does a weaver do? Answer in one sentence."
CHAT = [{"role": "user", "content": QUESTION}]
HELLO = [{"role": "user", "content": "Hello!"}]
OPENING = "A weaver is someone who"
USUAL_HTTP_PORT = 8000


def becomes_ready(stack: subprocess.Popen[bytes], client: tokenloom.Client) -> bool:
    while stack.poll() is None:
        try:
            client.check_health(timeout=5)
            return True
        except tokenloom.TokenloomError:
            time.sleep(0.1)
    return False


def can_chat(client: tokenloom.Client) -> bool:
    """A base model has no chat template, and only continues text."""
    try:
        client.tokenize(CHAT)
    except tokenloom.InvalidArgumentError:
        return False
    return True


def show_sample(client: tokenloom.Client, http_port: str) -> None:
    chats = can_chat(client)
    print(f"\n> {QUESTION if chats else OPENING}", flush=True)
    for delta in client.stream(CHAT if chats else OPENING, temperature=0, max_tokens=100 if chats else 30):
        print(printable(delta.text), end="", flush=True)
    print(f"\n\nServing at {client.address} until Ctrl-C. In another terminal, try:\n")
    if chats:
        print(f"  .venv/bin/tokenloom chat --address {client.address}")
    path, body = ("chat/completions", {"messages": HELLO}) if chats else ("completions", {"prompt": OPENING})
    print(f"  curl http://127.0.0.1:{http_port}/v1/{path} -d '{json.dumps(body | {'max_tokens': 50})}'")
    prompt = {"chat": {"messages": HELLO}} if chats else {"text": OPENING}
    request = json.dumps({"prompt": prompt, "stopping": {"max_tokens": 50}})
    method = "tokenloom.v1.InferenceService/GenerateStream"
    print(f"  grpcurl -plaintext -d '{request}' {client.address} {method}\n", flush=True)


def require_free(variable: str, port: str) -> None:
    if not (port.isdecimal() and 0 < int(port) < 1 << 16):
        sys.exit(f"error: {variable} must be a number from 1 to 65535, not {port!r}.")
    # Otherwise whatever holds the port could answer in the new service's place.
    try:
        check_port("127.0.0.1", int(port))
    except StartupError as error:
        sys.exit(f"error: {error}. Choose another, as in `make run {variable}=50061`.")


def default_http_port(grpc_port: int) -> int:
    """Many programs take the usual port, and that is no reason to stop."""
    with contextlib.suppress(StartupError):
        check_port("127.0.0.1", USUAL_HTTP_PORT)
        if grpc_port != USUAL_HTTP_PORT:
            return USUAL_HTTP_PORT
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def main(model: str, port: str, http_port: str) -> int:
    require_free("PORT", port)
    http_port = http_port or str(default_http_port(int(port)))
    require_free("HTTP_PORT", http_port)
    # Each request's log lines would break into the sample answer.
    os.environ.setdefault("TOKENLOOM_LOG_LEVEL", "warning")
    print(f"Starting {model}. A first start downloads it and compiles the kernels.", flush=True)
    flags = ["--model", model, "--port", port, "--http-port", http_port]
    # It gets each signal once, from here, and exits when the lifeline closes, however this process ends.
    stack, _lifeline = start_child("tokenloom_cli.attached", "up", flags)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: stack.terminate())
    with tokenloom.Client(f"127.0.0.1:{port}") as client:
        try:
            if becomes_ready(stack, client):
                show_sample(client, http_port)
        except tokenloom.TokenloomError as error:
            print_error(error, client.address)
    # Stopped before it had set its own handlers, it has done nothing wrong.
    return 0 if stack.wait() == -signal.SIGTERM else stack.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
