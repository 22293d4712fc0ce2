"""Answers a question from a folder of text: embed to find passages, rerank them, and generate from the best.

    tokenloom up --model sentence-transformers/all-MiniLM-L6-v2 --port 50052
    tokenloom up --model cross-encoder/ms-marco-MiniLM-L6-v2 --port 50053
    tokenloom up --model HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/answer_from_folder.py docs "How many tokens does a KV page hold?"

Needs numpy. It reads the .txt and .md files, and keeps its index in memory.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tokenloom

PASSAGE_WORDS = 120
# For one call, which may hold 2,048.
BATCH = 256
# Vectors are cheap and rough, so they choose the many. The reranker reads each of those, and chooses the few.
CANDIDATES, SOURCES = 20, 3


class Passage(NamedTuple):
    file: Path
    text: str


def read_passages(folder: Path) -> list[Passage]:
    """Paragraphs, with the long ones cut up."""
    passages = []
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() in (".txt", ".md") and file.is_file():
            for paragraph in re.split(r"\n\s*\n", file.read_text(encoding="utf-8-sig", errors="replace")):
                words = paragraph.split()
                for start in range(0, len(words), PASSAGE_WORDS):
                    passages.append(Passage(file, " ".join(words[start : start + PASSAGE_WORDS])))
    return passages


def nearest(client: tokenloom.Client, passages: list[Passage], question: str) -> list[Passage]:
    texts = [question, *(passage.text for passage in passages)]
    calls = (
        client.embed(texts[start : start + BATCH], truncate=True) for start in range(0, len(texts), BATCH)
    )
    vectors = np.concatenate([call.vectors for call in calls])
    # They have unit length, so a product is a cosine.
    similarities = vectors[1:] @ vectors[0]
    return [passages[index] for index in np.argsort(-similarities)[:CANDIDATES]]


def best(client: tokenloom.Client, candidates: list[Passage], question: str) -> list[Passage]:
    ranking = client.rerank(question, [each.text for each in candidates], top_n=SOURCES, truncate=True)
    return [candidates[result.index] for result in ranking.results]


def answer(client: tokenloom.Client, sources: list[Passage], question: str) -> str:
    # The best comes last, where a small model attends to it most.
    notes = "\n\n".join(source.text for source in reversed(sources))
    request = f"{notes}\n\nAnswer in one sentence, from the text above: {question}"
    return (
        client.generate([{"role": "user", "content": request}], temperature=0, max_tokens=100).choices[0].text
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answers a question from a folder of .txt and .md files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--address", default="127.0.0.1:50051", help="of the chat model")
    parser.add_argument("--embedder", default="127.0.0.1:50052")
    parser.add_argument("--reranker", default="127.0.0.1:50053")
    options = parser.parse_args()
    if not (found := read_passages(options.folder)):
        parser.error(f"{options.folder} has no text in .txt or .md files")
    with (
        tokenloom.Client(options.embedder) as embedder,
        tokenloom.Client(options.reranker) as reranker,
        tokenloom.Client(options.address) as writer,
    ):
        chosen = best(reranker, nearest(embedder, found, options.question), options.question)
        print(answer(writer, chosen, options.question))
    print("\nSources:", ", ".join(dict.fromkeys(str(passage.file) for passage in chosen)))
