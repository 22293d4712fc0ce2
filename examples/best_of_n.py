"""Samples several answers over one copy of the prompt, and keeps the one that the model finds likeliest.

Usage: python examples/best_of_n.py HOST:PORT [QUESTION]
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import tokenloom


def best_of(
    session: tokenloom.Session, prompt: list[int], n: int, length: int
) -> list[tuple[float, list[int]]]:
    """Each answer with its mean log-probability, best first."""

    def answer(branch: tokenloom.Context, seed: int) -> tuple[float, list[int]]:
        with branch:
            samples = list(branch.generate(length, session.model.eos_token_ids, temperature=0.8, seed=seed))
        return statistics.fmean(sample.logprob for sample in samples), [sample.token_id for sample in samples]

    # Each fork has a queue of its own, so the answers decode in the same steps.
    with session.context(prompt) as root, ThreadPoolExecutor(n) as threads:
        return sorted(threads.map(answer, [root.fork() for _ in range(n)], range(n)), reverse=True)


if __name__ == "__main__":
    with tokenloom.Client(sys.argv[1]) as client, client.session() as session:
        question = sys.argv[2] if len(sys.argv) > 2 else "In one sentence, why is the sky blue?"
        prompt = client.tokenize([{"role": "user", "content": question}])
        for score, tokens in best_of(session, prompt, n=4, length=24):
            print(f"{score:6.2f} {client.detokenize(tokens)!r}")
