"""Prompts to send: random ids, ids with shared prefixes, or the lines of a file."""

import json
import random
import re
from pathlib import Path

import tokenloom
from tokenloom._prompts import prompt_message


def random_prompts(
    count: int, length: int, vocab_size: int, *, prefix_length: int = 0, prefixes: int = 1, seed: int = 0
) -> list[list[int]]:
    """Each has `length` ids, of which the first `prefix_length` are one of `prefixes` shared runs."""
    generator = random.Random(seed)
    # Special tokens and the output layer's spare rows lie at the two ends.
    ids = range(vocab_size // 20, vocab_size - vocab_size // 10)
    shared = [generator.choices(ids, k=prefix_length) for _ in range(prefixes)]
    return [generator.choice(shared) + generator.choices(ids, k=length - prefix_length) for _ in range(count)]


def read_prompts(path: Path) -> list[tokenloom.Prompt]:
    """A line is text, ids or messages, bare or under an object's "prompt", "messages" or "text"."""
    data = path.read_bytes()
    prompts: list[tokenloom.Prompt] = []
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    for number, line in enumerate(re.split("\r\n?|\n", data.decode(json.detect_encoding(data))), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
            if isinstance(value, dict):
                keys = [key for key in ("prompt", "messages", "text") if key in value]
                if len(keys) != 1:
                    raise ValueError('an object needs exactly one of "prompt", "messages" and "text"')
                value = value[keys[0]]
            prompts.append(prompt_message(value))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} must be one whole JSON value: {error.msg} at column {error.colno}"
            ) from None
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from None
    if not prompts:
        raise ValueError("it holds no prompts")
    return prompts
