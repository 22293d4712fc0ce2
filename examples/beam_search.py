"""Beam search. Each beam is a fork, so beams share the pages of all that they have in common.

Usage: python examples/beam_search.py HOST:PORT [PROMPT]
"""

import sys

import tokenloom


def beam_search(
    session: tokenloom.Session, prompt: list[int], width: int, length: int
) -> list[tuple[float, list[int]]]:
    """The `width` best continuations of `length` tokens with their log-probabilities, best first."""
    beams = [(0.0, session.context(prompt))]
    for _ in range(length):
        # Asking them all before waiting for any lets their passes share a step.
        replies = [context.ask({"distribution": {"top_k": width}}) for _, context in beams]
        candidates = []
        for (score, context), reply in zip(beams, replies, strict=True):
            best = context.wait(reply)[0].distribution
            for token, logprob in zip(best.token_ids, best.logprobs, strict=True):
                candidates.append((score + logprob, context, token))
        winners = sorted(candidates, key=lambda candidate: -candidate[0])[:width]

        # A beam's first winner takes its context over, and the others fork it.
        unclaimed = {context for _, context in beams}
        beams = []
        for score, parent, _ in winners:
            beams.append((score, parent if parent in unclaimed else parent.fork()))
            unclaimed.discard(parent)
        for (_, context), (_, _, token) in zip(beams, winners, strict=True):
            context.fill([token])
        for context in unclaimed:
            context.close()

    for _, context in beams:
        context.close()
    return [(score, context.tokens[len(prompt) :]) for score, context in beams]


if __name__ == "__main__":
    with tokenloom.Client(sys.argv[1]) as client, client.session() as session:
        prompt = client.tokenize(sys.argv[2] if len(sys.argv) > 2 else "The best way to learn a language is")
        for score, tokens in beam_search(session, prompt, width=4, length=12):
            print(f"{score:7.2f} {client.detokenize(tokens)!r}")
