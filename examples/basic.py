"""Streams a chat, stops a second one from a callback, and reads why a third is refused.

Usage: python examples/basic.py HOST:PORT
"""

import sys

import tokenloom


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


with tokenloom.Client(sys.argv[1], timeout=60) as client:
    for delta in client.stream(ask("What is the capital of France?"), temperature=0, max_tokens=30):
        print(delta.text, end="", flush=True)
    print()

    # Stop cancels the call, and with it the model's work.
    story = client.generate_with_callback(
        ask("Tell me a long story."), lambda event: tokenloom.Stop, temperature=0, max_tokens=2000
    )
    print("story:", "cancelled" if story.stopped_by_callback else "finished")

    try:
        client.generate(ask("No tokens, please."), max_tokens=0)
    except tokenloom.InvalidArgumentError as error:
        print("refused:", error.reason, error.metadata["field"])
