"""Tuning a model's products, with a clock that favours chosen variants."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from tests.support.cases import mostly_large
from tests.support.direct_model import PROMPT, DirectModel, expected_logprobs, gap
from tests.support.families import without_choices, write_family
from tests.support.host_cuda import host_kernels
from tests.support.tiny_models import load_reference
from tokenloom_executor.layers.moe import Moe
from tokenloom_kernels.comparison import Comparison, KernelMismatch
from tokenloom_kernels.cuda.product_trials import check_methods, tune_products
from tokenloom_kernels.cuda.program import read_source
from tokenloom_kernels.cuda.tuner import Tuner
from tokenloom_kernels.interface import ProductUse, WeightFormat
from tokenloom_kernels.self_check_products import random_weights


def last_is_fastest():
    times = itertools.count(1)
    return lambda work: 0.5 ** next(times)


def tuned(kernels, uses, file, most_rows):
    kernels.tuner = Tuner(kernels.reproducible, last_is_fastest(), file)
    tune_products(kernels, uses, most_rows)
    return json.loads(file.read_text())


@pytest.mark.parametrize("family", mostly_large(["llama", "mixtral"], "mixtral"))
def test_a_tuned_model_asks_for_the_tuned_shapes_and_stays_as_close_as_transformers(tmp_path, family, caplog):
    folder = write_family(tmp_path / "model", family, **without_choices(family))
    direct = DirectModel(folder, kernels := host_kernels())
    uses = [use for layer in direct.model.scope.layers for use in layer.products()]
    choices = tuned(kernels, uses, tmp_path / "choices.json", 16)
    assert not caplog.records

    asked, chosen = set(), kernels.tuner.chosen
    kernels.tuner.chosen = lambda key: asked.add(key) or chosen(key)
    exact, narrow = (
        expected_logprobs(load_reference(folder, dtype), PROMPT[:4])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert gap(direct.logprobs(PROMPT[:4]), exact) <= 2 * gap(narrow, exact)
    assert asked and asked <= set(choices)


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_choice_is_what_runs(tmp_path, reproducible, caplog):
    check = Comparison(kernels := host_kernels(reproducible=reproducible))
    weight, x = random_weights(check, 48, 128, WeightFormat.Q8_0)[0], check.random(100, 128)
    before = kernels.linear(x, weight)
    choices = tuned(kernels, [ProductUse(weight)], tmp_path / "choices.json", 128)
    kernels._gpu.launched.clear()
    after, (program,) = kernels.linear(x, weight), kernels._gpu.launched
    assert not caplog.records
    if reproducible:
        assert all(name.replace("x", "").isdigit() for name in choices.values())
        assert dict(program.macros)["TILE_ROWS"] == 32 and torch.equal(after, before)
    else:
        assert (choices["linear Q8_0 48x128 rows=128 biased"], program.name) == ("widened", "widen_weights")


def test_ranks_leave_their_routers_untuned_so_that_they_choose_the_same_experts(tmp_path):
    model = DirectModel(write_family(tmp_path, "mixtral"), host_kernels()).model
    moe = next(layer for layer in model.scope.layers if isinstance(layer, Moe))
    assert [use.logits for use in moe.products()] == [True, False, False]
    moe.shard = SimpleNamespace(ranks=2)
    assert [use.logits for use in moe.products()] == [False, False]


def test_a_broken_method_stops_the_start_and_would_never_be_chosen(tmp_path, caplog):
    edits = {
        "widen_weights.cu": read_source("widen_weights.cu").replace("= tile[row][v]", "= tile[row ^ 1][v]")
    }
    check = Comparison(kernels := host_kernels(edits=edits))
    with pytest.raises(KernelMismatch, match=r"Q8_0.*widened"):
        check_methods(kernels, WeightFormat.Q8_0)
    uses = [ProductUse(random_weights(check, 48, 128, WeightFormat.Q8_0)[0])]
    assert "widened" not in tuned(kernels, uses, tmp_path / "choices.json", 128).values()
    assert "won't use the variant widened" in caplog.text
