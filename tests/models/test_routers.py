"""Every kernel set's routing against transformers' routers, given the same logits."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from tests.support.cpu_kernels import REFERENCE, cpu, noise
from tests.support.host_cuda import host_kernels
from tokenloom_kernels.experts import Router, RoutingRule
from tokenloom_kernels.self_check_experts import batch_of, matrices_of

# The shapes of published models. The third has DeepSeek-V3's groups.
ROUTERS = {
    "mixtral": (MixtralTopKRouter, RoutingRule(8, 2)),
    "unnormalized": (Qwen3MoeTopKRouter, RoutingRule(128, 8, normalize=False)),
    "groups": (Glm4MoeTopkRouter, RoutingRule(256, 8, True, True, 8, 4)),
    "one group": (Glm4MoeTopkRouter, RoutingRule(160, 8, True, False)),
    "gpt_oss": (GptOssTopKRouter, RoutingRule(32, 4)),
}


@pytest.fixture(
    scope="module", params=[lambda: REFERENCE, cpu, host_kernels], ids=["reference", "cpu", "cuda"]
)
def kernels(request):
    return request.param()


def route(kernels, logits, rule, correction=None, scale=1.0):
    ones = torch.ones(rule.experts)
    router = Router(rule, 0 * ones if correction is None else correction, scale * ones, range(rule.experts))
    return kernels.route(logits, router, batch_of(len(logits), kernels.device))


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_chooses_and_weighs_as_transformers_does(kernels, name):
    module, rule = ROUTERS[name]
    config = AutoConfig.for_model("glm4_moe", hidden_size=16, n_routed_experts=rule.experts)
    config.update({"num_experts": rule.experts, "num_experts_per_tok": rule.top_k, "n_group": rule.groups})
    config.update(
        {"topk_group": rule.top_groups, "norm_topk_prob": rule.normalize, "routed_scaling_factor": 2.5}
    )
    # Mostly negative, so that a masked expert's score of 0 would win.
    theirs, correction = module(config).requires_grad_(False), noise(rule.experts, seed=1) / 4 - 1
    theirs.weight.copy_(noise(rule.experts, 16) / 3)
    if rule.sigmoid:
        theirs.e_score_correction_bias.copy_(correction)
    logits, weights, experts = theirs(noise(24, 16, seed=2))
    ours = route(kernels, logits, rule, *((correction, 2.5) if rule.sigmoid else ()))
    expected = torch.zeros_like(logits).scatter(1, experts, weights)
    got = torch.zeros_like(logits).scatter(1, matrices_of(ours).long(), ours.weights)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_of_equal_experts_and_equal_groups_the_lower_index_wins(kernels, sigmoid):
    logits = torch.zeros(2, 72)
    logits[0, ::2], logits[1, [70, 37, 36, 5]] = -0.0, 1
    assert matrices_of(route(kernels, logits, RoutingRule(72, 3, sigmoid))).tolist() == [
        [0, 1, 2],
        [5, 36, 37],
    ]
    grouped = route(kernels, logits, RoutingRule(72, 4, sigmoid, True, 4, 2))
    assert matrices_of(grouped).tolist() == [[0, 1, 2, 3], [5, 36, 37, 0]]


@pytest.mark.parametrize(
    "rule", [RoutingRule(8, 8), RoutingRule(8, 3, True, True, 4, 2)], ids=["all", "groups"]
)
def test_a_row_that_is_not_finite_stays_in_bounds_and_spoils_no_other(kernels, rule):
    logits = noise(5, 8)
    logits[1], logits[2], logits[3] = torch.nan, -torch.inf, torch.inf
    mixed, alone = route(kernels, logits, rule), route(kernels, logits[[0, 4]], rule)
    assert sorted(mixed.places.flatten().tolist()) == list(range(5 * rule.top_k))
    assert set(matrices_of(mixed).flatten().tolist()) <= set(range(8))
    assert torch.equal(matrices_of(mixed)[[0, 4]], matrices_of(alone))
    assert torch.equal(mixed.weights[[0, 4]], alone.weights)
    assert mixed.weights[1].isnan().all()


def test_each_expert_that_is_used_has_one_group_and_no_other_has_any(kernels):
    logits = noise(6, 64)
    groups = route(kernels, logits, RoutingRule(64, 4)).groups
    used, counts = logits.topk(4).indices.unique(return_counts=True)
    sizes = groups.starts.diff()
    assert (groups.matrices[sizes > 0].tolist(), sizes[sizes > 0].tolist()) == (
        used.tolist(),
        counts.tolist(),
    )
