"""Tunes a LoRA adapter by evolution strategies, with no gradients: the model learns a favourite word.

Usage: python examples/tune_adapter.py HOST:PORT MODEL ADAPTER_DIR

MODEL and ADAPTER_DIR are the service's own. They, and `pip install peft`, are needed only to write the
blank adapter that tuning starts from: all the rest goes through the API.
"""

import random
import statistics
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import torch
import transformers

import tokenloom
from tokenloom.v1.common_pb2 import Adapter

PROMPTS = ["My favourite thing is the", "She opened the door and saw a"]
WORD = " loom"
STEPS, PAIRS = 8, 8
NOISE_SCALE, LEARNING_RATE = 0.02, 0.04


def write_blank_adapter(model: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=4)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, config).save_pretrained(str(folder))


def reward(client: tokenloom.Client, adapter: Adapter) -> float:
    """The word's log-probability. Any number that can be worked out from the model's answers would do."""
    return statistics.fmean(
        client.score(prompt, [WORD], adapter=adapter).results[0].logprob for prompt in PROMPTS
    )


def step(client: tokenloom.Client, base: str, name: str, seeds: list[int]) -> None:
    """Tries each seed's noise in both directions, and moves along each by how much better one did."""

    def advantage(seed: int) -> float:
        forth, back = (
            Adapter(name=base, noise_seed=seed, noise_scale=sign * NOISE_SCALE) for sign in (1, -1)
        )
        return reward(client, forth) - reward(client, back)

    # Requests that are sent together share steps, whatever their adapters.
    with ThreadPoolExecutor(len(seeds)) as pool:
        advantages = list(pool.map(advantage, seeds))
    total = sum(map(abs, advantages)) or 1
    client.derive_adapter(base, name, seeds, [LEARNING_RATE * each / total for each in advantages])


def main(address: str, model: str, adapter_dir: str) -> None:
    run, draw = uuid.uuid4().hex[:6], random.Random(0)
    names = [f"tuned-{run}-{index}" for index in range(STEPS + 1)]
    write_blank_adapter(model, Path(adapter_dir) / names[0])
    with tokenloom.Client(address, timeout=120) as client:
        for index, name in enumerate(names):
            if index:
                step(client, names[index - 1], name, [draw.getrandbits(64) for _ in range(PAIRS)])
            print(f"{name}: reward {reward(client, Adapter(name=name)):.3f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
