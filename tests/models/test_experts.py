"""Families with experts: how their checkpoints are stored, and what goes wrong with them."""

import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from structlog.testing import capture_logs

from tests.models.test_bad_checkpoints import assert_refused
from tests.support.cpu_kernels import cpu
from tests.support.direct_model import PROMPT, DirectModel, context_for, expected_logprobs, gap
from tests.support.families import edited, write_family
from tests.support.gguf_weights import EXPRESSIBLE, as_type, write_gguf
from tests.support.host_cuda import HostGpu
from tests.support.tiny_models import load_reference
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.synthetic import Pass, make_batch


def same_results(first, second):
    return torch.equal(DirectModel(first).logprobs(), DirectModel(second).logprobs())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "glm4_moe"])
def test_experts_load_as_published_and_as_transformers_fuses_them(family, family_folder, tmp_path):
    load_reference(family_folder(family)).save_pretrained(tmp_path, save_original_format=False)
    published, fused = (
        (folder / "model.safetensors").read_bytes() for folder in (family_folder(family), tmp_path)
    )
    assert b"experts.gate_up_proj" in fused and b"experts.gate_up_proj" not in published
    assert same_results(tmp_path, family_folder(family))


def test_widths_that_fill_no_whole_panel_match_transformers(tmp_path):
    folder = write_family(tmp_path, "gpt_oss", hidden_size=40, intermediate_size=20)
    assert gap(DirectModel(folder, cpu()).logprobs(), expected_logprobs(load_reference(folder))) < 0.03


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_quantizing_experts_at_load_gives_the_weights_of_a_quantized_gguf(family, tmp_path):
    folder = write_family(tmp_path / "twin", family, **EXPRESSIBLE.get(family, {}))
    path = write_gguf(folder, tmp_path / "model.gguf", as_type(GgmlType.Q8_0))
    quantized = DirectModel(folder, cpu(), quantize="q8_0").logprobs()
    assert gap(quantized, DirectModel(path, cpu()).logprobs()) < 1e-3
    assert gap(quantized, DirectModel(folder, cpu()).logprobs()) > 1e-2


@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_random_weights_need_only_a_config(family, family_folder, tmp_path):
    folder = edited(family_folder(family), tmp_path / "m")
    (folder / "model.safetensors").unlink()
    first, second = (DirectModel(folder, cpu(), random_weights=True).logprobs() for _ in range(2))
    assert first.isfinite().all() and torch.equal(first, second)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_replayed_step_routes_its_new_rows_and_gives_each_the_bits_that_it_has_alone(name, family_folder):
    kernels = cpu() if name == "cpu" else CudaKernels(torch.bfloat16, True, HostGpu())
    model = DirectModel(family_folder("glm4_moe"), kernels).model

    def runner(rows):
        batch = make_batch([Pass(0, 1, [page]) for page in range(rows)], kernels.device)
        context, order = context_for(model, batch, rows), torch.arange(rows, dtype=torch.int32)
        hidden = torch.empty(rows, 64, dtype=kernels.dtype)

        def work():
            kernels.copy_rows(hidden, order, model.forward(model.embedding(batch.tokens), context), order)

        def run(tokens):
            batch.tokens.copy_(torch.tensor(tokens))
            kernels.replay(rows, work, work)
            return hidden.clone()

        return run

    together, alone = runner(19), runner(1)
    together(PROMPT[:19])
    assert torch.equal(together(PROMPT[19:38])[::6], torch.cat([alone([token]) for token in PROMPT[19:38:6]]))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "layers.1.block_sparse_moe.experts.0.w3.weight"),
        ("glm4_moe", "layers.1.mlp.experts.5.down_proj.weight"),
        ("glm4_moe", "layers.1.mlp.gate.e_score_correction_bias"),
        ("granitemoe", "layers.0.block_sparse_moe.input_linear.weight"),
        ("gpt_oss", "layers.0.mlp.experts.down_proj_bias"),
    ],
)
def test_a_missing_expert_names_its_tensor(family, name, family_folder, tmp_path):
    folder = edited(
        family_folder(family), tmp_path / "m", tensors=lambda w: {k: w[k] for k in w if name not in k}
    )
    assert_refused(folder, f"has no tensor '{name}'")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be at most"),
        ("mixtral", {"num_local_experts": 10**6}, "num_local_experts must be"),
        ("mixtral", {"num_local_experts": 3}, "gate.weight' has shape [4, 64]"),
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "scoring_func 'sigmoid' isn't supported, only 'softmax'"),
        ("granitemoe", {"shared_intermediate_size": 32}, "shared_intermediate_size isn't supported"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method 'greedy' isn't supported, only 'noaux_tc'"),
        ("glm4_moe", {"n_group": 3}, "n_group is 3"),
        ("glm4_moe", {"topk_group": 5}, "topk_group must be at most"),
        ("glm4_moe", {"topk_group": 1}, "the 2 experts that are eligible"),
    ],
)
def test_a_router_that_cannot_be_served_is_refused_by_name(family, changes, cause, family_folder, tmp_path):
    assert_refused(edited(family_folder(family), tmp_path / "m", **changes), cause)


def test_heads_that_are_not_used_are_skipped_with_a_log_line(family_folder, tmp_path):
    extra = dict.fromkeys(
        ["model.layers.2.eh_proj.weight", "mtp.fc.weight", "mtp.norm.weight"], torch.ones(3)
    )
    folder = edited(family_folder("glm4_moe"), tmp_path / "m", tensors=lambda weights: weights | extra)
    with capture_logs() as logs:
        assert same_results(folder, family_folder("glm4_moe"))
    (line,) = [line for line in logs if "skipping" in line["event"]]
    assert (line["count"], line["parts"]) == (3, ["layers.2", "mtp"])
