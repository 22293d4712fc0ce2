"""What driving the model from a client costs: decoding beside Generate's, beam search beside transformers'.

Usage: python -m benchmarks.sessions HOST:PORT [--reference MODEL]
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import tokenloom
from examples.beam_search import beam_search


def decoding(
    address: str, prompt_tokens: int = 64, output_tokens: int = 128, rounds: int = 5
) -> dict[str, Any]:
    """Tokens a second for one greedy sequence, after its first token, and each session loop's overhead.

    The three ways take turns, so that a change in the machine's load falls on all of them.
    """
    with tokenloom.Client(address) as client, client.session() as session:
        prompt = _prompt(session, prompt_tokens)

        def generate() -> Iterable[int]:
            for delta in client.stream(prompt, max_tokens=output_tokens, temperature=0, ignore_eos=True):
                yield from delta.token_ids

        def pipelined() -> Iterable[int]:
            with session.context(prompt) as context:
                yield from (sample.token_id for sample in context.generate(output_tokens, temperature=0))

        def round_trip() -> Iterable[int]:
            with session.context(prompt) as context:
                yield from (context.step(temperature=0).token_id for _ in range(output_tokens))

        ways = [generate, pipelined, round_trip]
        seconds: dict[str, list[float]] = {way.__name__: [] for way in ways}
        outputs = set()
        for way in ways * rounds:
            tokens, times = zip(*((token, time.perf_counter()) for token in way()), strict=True)
            seconds[way.__name__].append(times[-1] - times[0])
            outputs.add(tokens)

    medians = {name: statistics.median(each) for name, each in seconds.items()}
    return {
        "tokens_per_second": {name: (output_tokens - 1) / median for name, median in medians.items()},
        "overhead": {name: medians[name] / medians["generate"] - 1 for name in ("pipelined", "round_trip")},
        "same_tokens": len(outputs) == 1,
    }


def beams(
    address: str, reference: str, prompt_tokens: int = 64, width: int = 4, length: int = 32, rounds: int = 3
) -> dict[str, Any]:
    """Seconds for one search, prompt included. transformers runs `reference`, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    with tokenloom.Client(address) as client, client.session() as session:
        prompt, steps = _prompt(session, prompt_tokens), client.stats()[0].steps
        seconds, found = _timed(lambda: beam_search(session, prompt, width, length), rounds)
        steps = client.stats()[0].steps - steps

    model = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32).eval()
    settings = {
        "num_beams": width,
        "num_return_sequences": width,
        "max_new_tokens": length,
        "do_sample": False,
    }
    reference_seconds, wanted = _timed(
        lambda: model.generate(torch.tensor([prompt]), eos_token_id=None, **settings), rounds
    )
    return {
        "seconds": {"session": seconds, "transformers": reference_seconds},
        "steps_per_token": steps / rounds / length,
        "same_beams": [tokens for _, tokens in found] == wanted[:, len(prompt) :].tolist(),
    }


def _prompt(session: tokenloom.Session, length: int) -> list[int]:
    return random.Random(0).choices(range(session.model.vocab_size // 2), k=length)


def _timed(work: Callable[[], Any], rounds: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(rounds):
        start, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--reference", help="the served model's name or folder, to compare beam search")
    arguments = parser.parse_args()
    print(json.dumps(decoding(arguments.address), indent=2))
    if arguments.reference:
        print(json.dumps(beams(arguments.address, arguments.reference), indent=2))
