"""`make run`: serves MODEL on PORT, streams one answer once it is ready, and goes on until Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import time

import tokenloom
from tokenloom.internal.startup import StartupError
from tokenloom.internal.transport import check_port

TOKENLOOM = [sys.executable, "-m", "tokenloom_cli"]
QUESTION = "What does a weaver do? Answer in one sentence."


def becomes_ready(stack: subprocess.Popen[bytes], address: str) -> bool:
    with tokenloom.Client(address, timeout=5) as client:
        while stack.poll() is None:
            try:
                client.check_health()
                return True
            except tokenloom.TokenloomError:
                time.sleep(0.1)
    return False


def show_sample(address: str) -> None:
    print(f"\n> {QUESTION}", flush=True)
    flags = ["--address", address, "--temperature", "0", "--max-tokens", "100"]
    subprocess.run([*TOKENLOOM, "chat", *flags, QUESTION], check=False)
    chat = {"messages": [{"role": "user", "content": "Hello!"}]}
    request = json.dumps({"prompt": {"chat": chat}, "stopping": {"max_tokens": 50}})
    print(
        f"\nServing at {address} until Ctrl-C. In another terminal, try:\n\n"
        f"  .venv/bin/tokenloom chat --address {address}\n"
        f"  grpcurl -plaintext -d '{request}' {address} tokenloom.v1.InferenceService/GenerateStream\n",
        flush=True,
    )


def main(model: str, port: str) -> int:
    # Otherwise whatever holds the port could answer in the new service's place.
    try:
        check_port("127.0.0.1", int(port))
    except (StartupError, ValueError, OverflowError) as error:
        sys.exit(f"error: {error}. Choose another, as in `make run PORT=50061`.")
    # Each request's log lines would break into the sample answer.
    os.environ.setdefault("TOKENLOOM_LOG_LEVEL", "warning")
    print(f"Starting {model}. A first start downloads it and compiles the kernels.", flush=True)
    # In a session of its own, so that it gets each signal once, from here.
    stack = subprocess.Popen([*TOKENLOOM, "up", "--model", model, "--port", port], start_new_session=True)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: stack.terminate())
    if becomes_ready(stack, f"127.0.0.1:{port}"):
        show_sample(f"127.0.0.1:{port}")
    return stack.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
