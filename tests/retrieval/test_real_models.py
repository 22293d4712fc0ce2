"""Published embedders and rerankers through both services, against their own libraries."""

import sys

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import tokenloom
from tests.support.forked import forked_stack
from tests.support.tools import ROOT, output_of

pytestmark = pytest.mark.large

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FACTS = {
    "mill.txt": "The mill at Harrow Ford was built in 1821.\n\nIts wheel is turned by the river Wend.",
    "notes/bakery.md": "# The bakery\n\nThe bakery opens at six, and sells rye bread.",
    "notes/ferry.txt": "The ferry crosses the lake twice a day. A ticket costs four euros.",
}
TEXTS = [
    *FACTS.values(),
    "",
    "query: How far is Zürich from 東京? 🚆",
    "def f(x):\n\treturn x ** 2  # https://example.com/a_b?c=1",
    "Ἐν ἀρχῇ ἦν ὁ λόγος. Привет, мир! \x00\u200b ﬁne",
    (ROOT / "LICENSE").read_text(),
]


@pytest.mark.parametrize(
    "model",
    [
        MINILM,
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_vectors_are_sentence_transformers_and_the_same_bits_in_a_batch(model):
    texts = [text[:3000] for text in TEXTS]
    theirs = SentenceTransformer(model, device="cpu").encode(texts, batch_size=1, normalize_embeddings=True)
    with forked_stack(model) as service, tokenloom.Client(service.address) as client:
        together = client.embed(texts, truncate=True).vectors
        assert [client.embed(text, truncate=True).vectors[0] for text in texts] == list(together)
    print(model, "largest error", np.abs(together - theirs).max())
    assert (together * theirs).sum(1).min() > 0.9995
    assert np.abs(together - theirs).max() < 1e-4


def test_logits_are_the_cross_encoders():
    theirs = CrossEncoder(RERANKER, device="cpu", activation_fn=torch.nn.Identity())
    with forked_stack(RERANKER) as service, tokenloom.Client(service.address) as client:
        for query in "When was the mill built?", "":
            expected = theirs.predict([(query, text) for text in TEXTS], batch_size=1)
            results = client.rerank(query, TEXTS, truncate=True).results
            print("largest error", error := max(abs(each.logit - expected[each.index]) for each in results))
            assert error < 0.03 and len(results) == len(TEXTS)


def test_the_example_answers_from_a_folder(smol_stack, tmp_path):
    (tmp_path / "notes").mkdir()
    for name, text in FACTS.items():
        (tmp_path / name).write_text(text)
    with forked_stack(MINILM) as embedder, forked_stack(RERANKER) as reranker:
        flags = [
            "--address",
            smol_stack.address,
            "--embedder",
            embedder.address,
            "--reranker",
            reranker.address,
        ]
        printed = output_of(
            sys.executable, "examples/answer_from_folder.py", tmp_path, "When was the mill built?", *flags
        )
    answer, _, sources = printed.partition("Sources: ")
    assert "1821" in answer and sources.startswith(str(tmp_path / "mill.txt"))
