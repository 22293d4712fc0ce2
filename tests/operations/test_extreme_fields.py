"""The executor trusts the frontend, so it must cope with every value that the frontend lets through."""

from tests.support.calls import bearer, read_all, request
from tests.support.tiny_models import VOCAB_SIZE

HUGE, TINY, MOST = 3.4e38, 1e-45, 2**32 - 1
SAMPLINGS = [
    *({name: value} for name in ("temperature", "repetition_penalty") for value in (TINY, 2e-38, HUGE)),
    *({name: value} for name in ("presence_penalty", "frequency_penalty") for value in (-HUGE, HUGE)),
    *({name: value} for name in ("top_p", "min_p") for value in (0, TINY, 1)),
    {"top_k": MOST},
    {"logit_bias": {4: HUGE, 5: -HUGE}, "temperature": 0.01},
    {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -HUGE), "temperature": 0.01},
]


def test_the_most_extreme_accepted_values_are_answered(guarded):
    asked = [request(sampling=sampling, logprobs=64, seed=2**64 - 1) for sampling in SAMPLINGS]
    asked.append(request([4] * 500, MOST, stopping={"min_tokens": MOST}))
    stream = guarded.frontend.inference.GenerateStream
    reasons = [read_all(stream(one, metadata=bearer("bo-token"), timeout=60))[1] for one in asked]
    assert [(str(one.sampling)[:80], why) for one, why in zip(asked, reasons, strict=True) if why] == []
    assert "Traceback" not in guarded.executor.log
