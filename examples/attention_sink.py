"""Generates without end in a fixed number of pages: a few first tokens, and a window of recent ones.

Models park attention on their first tokens, so those stay. The window's keys are turned back as it slides,
so positions never reach the context length. This needs a rotary model.

Usage: python examples/attention_sink.py HOST:PORT [PROMPT]
"""

import sys
from collections.abc import Iterator

import tokenloom


def stream(
    context: tokenloom.Context, length: int, sink: int = 4, window: int = 44, stride: int = 16
) -> Iterator[int]:
    """Slides `stride` tokens at a time, since each slide copies the whole window."""
    while length:
        if len(context) >= sink + window:
            dropped = len(context) - (sink + window - stride)
            context.keep(sink, range(sink + dropped, len(context)), position_shift=-dropped)
        count = min(length, sink + window - len(context))
        for sample in context.generate(count, temperature=0.7, seed=1):
            yield sample.token_id
        length -= count


if __name__ == "__main__":
    with tokenloom.Client(sys.argv[1]) as client, client.session() as session:
        prompt = client.tokenize(
            sys.argv[2] if len(sys.argv) > 2 else "Once upon a time, in a quiet village,"
        )
        with session.context(prompt) as context:
            tokens = list(stream(context, length=100))
            print(client.detokenize(tokens))
            print(f"{len(tokens)} tokens, with {len(context)} in the context")
