"""The definition of one draw, with a full sort."""

import numpy as np
import numpy.typing as npt

from .layout import NO_TOKEN, split_mix

Floats = npt.NDArray[np.float32]
Ints = npt.NDArray[np.int32]

# Extreme biases and penalties are clamped to this, so that differences of scores stay finite.
SCORE_LIMIT = 1e38


def sample_row(logits: Floats, settings: np.void, lists: Ints, result: np.void) -> None:
    """Fills a SAMPLE_RESULT record. Log-probabilities count every logit, and no sampling setting."""
    result["token"] = NO_TOKEN
    if not np.isfinite(logits.max()):
        return
    scores = adjusted_scores(logits, settings, lists)
    if scores.max() == -np.inf:
        return
    result["token"] = scores.argmax() if settings["temperature"] == 0 else _draw(scores, settings)
    if settings["logprob_count"]:
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        result["logprob"] = logprobs[result["token"]]
        best = np.argsort(-logits[: settings["token_count"]], kind="stable")[: settings["logprob_count"] - 1]
        result["top_ids"][: len(best)] = best
        result["top_logprobs"][: len(best)] = logprobs[best]


@np.errstate(over="ignore", invalid="ignore")
def adjusted_scores(logits: Floats, settings: np.void, lists: Ints) -> Floats:
    """The logits after bias, constraint and penalties. An id that can't be drawn has -inf."""
    scores = logits[: settings["token_count"]].copy()

    def known(ids: Ints) -> npt.NDArray[np.bool_]:
        """A request may hold ids that the tokenizer lacks."""
        return (ids >= 0) & (ids < len(scores))

    biased, bias_bits = lists[settings["bias_start"] :][: 2 * settings["bias_count"]].reshape(-1, 2).T
    scores[biased[known(biased)]] += bias_bits[known(biased)].view(np.float32)
    if settings["allowed_count"]:
        words = lists[settings["allowed_start"] :][: settings["allowed_count"]]
        scores[np.unpackbits(words.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    banned = scores == -np.inf

    history = lists[settings["history_start"] :][: settings["history_count"]]
    seen = np.unique(history[known(history)])
    penalty = settings["repetition_penalty"]
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    scores = scores.clip(-SCORE_LIMIT, SCORE_LIMIT)
    output = history[settings["prompt_count"] :]
    written, counts = np.unique(output[known(output)], return_counts=True)
    scores[written] -= settings["frequency_penalty"] * np.float32(counts) + settings["presence_penalty"]
    return np.where(banned, np.float32(-np.inf), scores.clip(-SCORE_LIMIT, SCORE_LIMIT))


def kept_weights(scores: Floats, settings: np.void) -> npt.NDArray[np.float64]:
    """Each id's probability after temperature and the three filters, as a share of the best one's."""
    weights = np.exp((scores.astype(np.float64) - scores.max()) / settings["temperature"])
    order = np.argsort(-scores, kind="stable")
    if settings["top_k"]:
        weights[order[settings["top_k"] :]] = 0
    if settings["top_p"] < 1:
        through = weights[order].cumsum()
        weights[order[1:][through[:-1] >= settings["top_p"] * through[-1]]] = 0
    return np.where(weights >= settings["min_p"], weights, 0)


def _draw(scores: Floats, settings: np.void) -> int:
    """An exponential race: each id gets a waiting time from the key, and weight / time picks the winner.

    Unlike a walk along the cumulative sum, it needs no order among ids, and a small change to the logits
    rarely changes the winner.
    """
    bits = split_mix(np.array([settings["key"]]), np.arange(len(scores), dtype=np.uint64))
    # 32 bits, held below 1 in float32 too. Winners have small values, where a float is finest.
    uniform = np.minimum(((bits >> np.uint64(32)) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return int((kept_weights(scores, settings) / -np.log1p(-uniform)).argmax())
