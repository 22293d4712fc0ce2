"""The examples, as programs on a real model and as functions against an independent answer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import sessions as benchmark
from examples import attention_sink, beam_search, best_of_n, draft_tree
from tests.support.direct_model import PROMPT, TOLERANCE

EXAMPLES = Path(beam_search.__file__).parent


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("beam_search", "immerse yourself"),
        ("best_of_n", "sky"),
        ("draft_tree", "24 tokens in"),
        ("attention_sink", "100 tokens, with 46 in the context"),
        ("agent", f"answer: 347 times 29 is {347 * 29}"),
    ],
)
def test_an_example_runs(smol_stack, name, text):
    command = [sys.executable, EXAMPLES / f"{name}.py", smol_stack.address]
    assert text in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=200).stdout


def test_beam_search_finds_transformers_beams(session, reference):
    wanted = reference.generate(
        torch.tensor([PROMPT[:30]]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=20,
        eos_token_id=None,
        length_penalty=0.0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    scores, beams = zip(*beam_search.beam_search(session, PROMPT[:30], width=4, length=20), strict=True)
    assert list(beams) == wanted.sequences[:, 30:].tolist()
    assert scores == pytest.approx(wanted.sequences_scores.tolist(), abs=TOLERANCE)


def test_best_of_n_gives_generates_answers_and_runs_the_prompt_once(client, session):
    before = client.stats()[0].computed_tokens
    answers = best_of_n.best_of(session, PROMPT, n=4, length=10)
    assert client.stats()[0].computed_tokens - before <= len(PROMPT) - 1 + 4 * 10
    wanted = [client.generate(PROMPT, max_tokens=10, temperature=0.8, seed=seed) for seed in range(4)]
    assert sorted(tokens for _, tokens in answers) == sorted(
        list(each.choices[0].token_ids) for each in wanted
    )


def test_a_draft_tree_gives_the_greedy_tokens_in_fewer_passes(monkeypatch, client, session):
    wanted = list(client.generate(PROMPT, max_tokens=44, temperature=0, ignore_eos=True).choices[0].token_ids)
    assert draft_tree.decode(session, PROMPT, 40)[0] == wanted[:40]

    def draft(text):
        """The right branch comes last, so that its slots have to move."""
        root, (first, second, third) = text[-1], wanted[len(text) - len(PROMPT) :][:3]
        paths = [(), (first ^ 1,), (first,), (first, second ^ 1), (first, second), (first, second, third)]
        return [(root, *path) for path in paths]

    monkeypatch.setattr(draft_tree, "draft", draft)
    assert draft_tree.decode(session, PROMPT, 40) == (wanted[:40], 10)


def test_an_attention_sink_outlasts_the_context_length_in_a_few_pages(client, session):
    with session.context(PROMPT) as context:
        tokens = list(attention_sink.stream(context, session.model.context_length + 20))
        assert len(tokens) == session.model.context_length + 20
        assert context.tokens == PROMPT[:4] + tokens[4 - len(context) :]
        assert client.stats()[0].sessions[session.info.id] <= 3


def test_the_benchmark_compares_equal_work(tiny_stack, tiny_model):
    assert benchmark.decoding(tiny_stack.address, output_tokens=8, rounds=1)["same_tokens"]
    assert benchmark.beams(tiny_stack.address, tiny_model, length=4, rounds=1)["same_beams"]


def test_the_guides_program_runs(smol_stack):
    guide = (EXAMPLES.parent / "docs" / "sessions.md").read_text()
    program, printed = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", guide, re.DOTALL).groups()
    command = [sys.executable, "-c", program.replace("127.0.0.1:50051", smol_stack.address)]
    assert (
        subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=200).stdout == printed
    )
