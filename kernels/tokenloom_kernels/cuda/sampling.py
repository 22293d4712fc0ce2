"""Launches the sampler: many blocks survey a row's logits, and then one draws from what they found."""

import torch
from torch import Tensor

from .launcher import Launcher
from .program import Program

CHUNK_IDS = 256
_CHUNK_WORDS = 8
SURVEY = Program("sample_survey", threads=256, macros=(("CHUNK_IDS", CHUNK_IDS),))
SAMPLE = Program("sample", threads=512, macros=SURVEY.macros)


def sample(launch: Launcher, logits: Tensor, settings: Tensor, lists: Tensor, results: Tensor) -> None:
    rows, vocabulary = logits.shape
    count = -(-vocabulary // CHUNK_IDS)
    chunks = launch.empty(rows, count, _CHUNK_WORDS, dtype=torch.int32)
    scores = launch.empty(rows, vocabulary, dtype=torch.float32)
    grid = rows, -(-count * 32 // SURVEY.threads)
    launch(SURVEY, grid, chunks, scores, logits, settings, lists, vocabulary)
    launch(SAMPLE, (rows,), results, chunks, scores, logits, settings, vocabulary)
