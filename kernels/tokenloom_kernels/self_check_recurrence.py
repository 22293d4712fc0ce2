"""The start-up check of the recurrent layers' kernels."""

import torch

from .comparison import Comparison
from .recurrence import Convolution, DeltaHeads, DeltaRule
from .synthetic import recurrent_steps


def check_recurrence(check: Comparison) -> None:
    check_convolve(check, 200, taps=4)
    check_delta_rule(check, DeltaHeads(1, 128, 2, 40))


def check_convolve(check: Comparison, channels: int, taps: int) -> None:
    for gated in (False, True):
        weight = check.random(taps + 1, channels, dtype=torch.float32)
        convolution = Convolution(weight[1:], weight[0] if gated else None, gated)
        width = channels * (3 if gated else 1)
        compare_steps(check, "convolve", [width], convolution, (taps - 1) * channels)


def check_delta_rule(check: Comparison, heads: DeltaHeads) -> None:
    rate, rate_bias = check.random(2, heads.values, dtype=torch.float32)
    scale = 1 + check.random(heads.value_size, dtype=torch.float32) / 4
    widths = [sum(heads.widths), heads.widths[2], 2 * heads.values]
    rule = DeltaRule(heads, rate.exp() / 4, rate_bias, scale, 1e-3)
    compare_steps(check, "delta_rule", widths, rule, heads.state_size)


def compare_steps(
    check: Comparison, kernel: str, widths: list[int], weights: object, state_size: int
) -> None:
    """A set lays its states out as it likes, so they are checked by what a later step makes of them."""
    batches, count = recurrent_steps(check.kernels.device)
    ours, theirs = (
        each.new_states(count, state_size + 16)[:, 16:] for each in (check.kernels, check.reference)
    )
    for batch in batches:
        inputs, real = (
            [check.random(len(batch.slots), width + 8)[:, 8:] for width in widths],
            int(batch.pass_starts[-1]),
        )
        expected = getattr(check.reference, kernel)(*(x.float() for x in inputs), weights, theirs, batch)
        got = getattr(check.kernels, kernel)(*inputs, weights, ours, batch)
        check.expect(kernel, got[:real], expected[:real])
        check.expect(kernel, got[real:] * 0, expected[real:] * 0, exactly=True)
