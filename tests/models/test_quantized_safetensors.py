"""Checkpoints in FP8, MXFP4, compressed-tensors, AWQ and GPTQ, against their twins in floats."""

import json
import os
from unittest.mock import patch

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs
from transformers import AwqConfig, GPTQConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.cpu_kernels import cpu
from tests.support.direct_model import TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.families import write_family
from tests.support.gguf_weights import as_type, rounded_to_q8_0, write_gguf
from tests.support.quantized_checkpoints import awq, compressed, fp8_blocks, gptq, write_quantized
from tests.support.tiny_models import load_reference, write_model
from tokenloom_common.failures import StartupError
from tokenloom_executor.models.loading import ModelSource
from tokenloom_executor.weights import packed_matrices
from tokenloom_executor.weights.checkpoint import Part, TensorSpec
from tokenloom_executor.weights.quantization import format_of, to_floats
from tokenloom_executor.weights.quantization_config import packings_of
from tokenloom_executor.weights.sharding import Shard

PACKED, FLOAT8 = "pack-quantized", {"type": "float", "num_bits": 8}
METHODS = {
    "fp8 by block": (fp8_blocks(32, 128), "FP8_128"),
    "fp8 by small block": (fp8_blocks(64, 32), "FP8_32"),
    "fp8 by channel": (compressed("float-quantized", strategy="channel", **FLOAT8), "FP8_128"),
    "fp8 by tensor": (compressed("float-quantized", strategy="tensor", **FLOAT8), "FP8_128"),
    "compressed fp8 by block": (
        compressed("float-quantized", strategy="block", block_structure=[64, 128], **FLOAT8),
        "FP8_128",
    ),
    "int4": (compressed(PACKED, num_bits=4, group_size=128), "INT4_128"),
    "int4 with zeros": (
        compressed(PACKED, torch.float16, num_bits=4, group_size=32, symmetric=False),
        "INT4_32",
    ),
    "packed int8": (compressed(PACKED, num_bits=8, group_size=64, symmetric=False), "INT8_32"),
    "int8": (compressed("int-quantized", num_bits=8, strategy="channel"), "INT8_128"),
    "int8 with zeros": (
        compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
        "INT8_128",
    ),
    "compressed mxfp4": (
        compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32, scale_dtype=torch.uint8),
        "MXFP4",
    ),
    "awq": (awq(64), "INT4_64"),
    "gptq": (gptq(4, 128), "INT4_128"),
    "gptq v2 in 8 bits": (gptq(8, -1, "gptq_v2"), "INT8_128"),
}
DOWN = "layers.1.mlp.down_proj"
SPEC = TensorSpec(f"{DOWN}.weight", (256, 384))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("wide"),
        hidden_size=256,
        intermediate_size=384,
        head_dim=32,
        num_attention_heads=8,
        num_key_value_heads=4,
    )


def opened(folder):
    """The checkpoint, after the model's tensors have been matched with it."""
    checkpoint = ModelSource(str(folder)).open_checkpoint()
    with patch.object(ModelSource, "open_checkpoint", return_value=checkpoint):
        return checkpoint, DirectModel(folder)


@pytest.mark.parametrize("name", METHODS)
def test_each_method_is_held_exactly_and_matches_transformers(name, wide, tmp_path):
    method, format = METHODS[name]
    folder, twin = write_quantized(wide, tmp_path, method)
    (checkpoint, direct), expected = (
        opened(folder),
        load_file(twin / "model.safetensors")[f"model.{SPEC.name}"],
    )
    for part in (Part.whole(SPEC.shape), Part(torch.tensor([200, 9, 10, 3]), range(128, 256))):
        matrix = checkpoint.read(SPEC, part)
        assert format_of(matrix).name == format
        assert torch.equal(to_floats(matrix), part.of(expected))
    assert gap(direct.logprobs(), expected_logprobs(load_reference(twin))) < 1e-3


@pytest.mark.parametrize("name", ["fp8 by block", "gptq", "compressed mxfp4"])
def test_the_cpu_kernels_keep_the_released_tolerance(name, wide, tmp_path):
    folder, twin = write_quantized(wide, tmp_path, METHODS[name][0])
    assert gap(DirectModel(folder, cpu(1)).logprobs(), expected_logprobs(load_reference(twin))) < TOLERANCE


def test_groups_in_the_order_of_activations_are_widened_with_a_line_in_the_log(wide, tmp_path, monkeypatch):
    # So that each matrix is widened in several pieces, as a large one is.
    monkeypatch.setattr(packed_matrices, "_WIDENED_CHUNK_ELEMENTS", 30_000)
    folder, twin = write_quantized(wide, tmp_path, gptq(4, 64, desc_act=True))
    with capture_logs() as lines:
        logprobs = DirectModel(folder).logprobs()
    assert [line["held_as"] for line in lines if line["event"] == "widening weights"] == ["Q8_0"]
    rounded = rounded_to_q8_0(load_reference(twin), lambda name: "_proj" in name)
    assert gap(logprobs, expected_logprobs(rounded)) < 1e-3


@pytest.mark.parametrize(
    ("config", "zeros_less"),
    [
        (AwqConfig(group_size=64), 0),
        (AwqConfig(group_size=64, backend="torch_awq"), 0),
        (GPTQConfig(4, group_size=64), 1),
        (GPTQConfig(4, group_size=64, format="gptq_v2"), 0),
    ],
)
def test_settings_are_read_as_transformers_saves_them(config, zeros_less):
    (packing,) = packings_of({"quantization_config": json.loads(json.dumps(config.to_dict()))})
    assert (packing.bits, packing.block, packing.zeros_less) == (4, (1, 64), zeros_less)


def test_gpt_oss_experts_stay_in_mxfp4(tmp_path):
    twin = write_family(tmp_path / "twin", "gpt_oss", intermediate_size=64)
    floats, generator = load_file(twin / "model.safetensors"), torch.Generator().manual_seed(0)
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(
            256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8
        )
        scales = torch.randint(120, 123, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    assert len(tensors) > len(floats)
    (folder := tmp_path / "mxfp4").mkdir()
    config = json.loads((twin / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    for target, contents in ((folder, tensors), (twin, floats)):
        save_file(contents, target / "model.safetensors", {"format": "pt"})
    assert gap(DirectModel(folder).logprobs(), expected_logprobs(load_reference(twin))) < 1e-3


@pytest.mark.parametrize("kind", ["floats", "awq", "gguf"])
def test_a_rank_reads_only_its_part(kind, wide, tmp_path, monkeypatch):
    model = wide if kind == "floats" else write_quantized(wide, tmp_path, awq(32))[0]
    if kind == "gguf":
        model = write_gguf(wide, tmp_path / "model.gguf", as_type(GGMLQuantizationType.Q8_0))
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(real(*arguments)) or counts[-1])

    def bytes_read(shard):
        counts.clear()
        DirectModel(model, shard=shard)
        return sum(counts)

    whole, half, quarter = (bytes_read(Shard(ranks - 1, ranks)) for ranks in (1, 2, 4))
    # What every rank holds, such as the embedding, cancels out.
    assert whole - half == 2 * (half - quarter) > 0


def edit(folder, suffix, change):
    stored, name = load_file(folder / "model.safetensors"), f"model.{DOWN}.{suffix}"
    if (changed := change(stored.pop(name))) is not None:
        stored[name] = changed.contiguous()
    save_file(stored, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "suffix", "change", "cause"),
    [
        ("fp8 by block", "weight_scale_inv", lambda scales: scales.T, r"has shape \[3, 8\], but .* \[8, 3\]"),
        ("fp8 by block", "weight_scale_inv", lambda scales: scales / 0, "holds NaN or infinity"),
        (
            "fp8 by block",
            "weight",
            lambda codes: codes.view(torch.uint8).fill_(255).view(codes.dtype),
            "holds NaN",
        ),
        ("fp8 by block", "weight", lambda codes: codes.view(torch.float8_e5m2), "has type F8_E5M2"),
        ("fp8 by channel", "weight_scale", lambda scales: None, ""),
        ("int4", "weight_scale", lambda scales: scales[:, :1], "has shape"),
        ("int4 with zeros", "weight_zero_point", lambda zeros: None, ""),
        ("awq", "qzeros", lambda zeros: zeros.float(), "has type F32"),
        ("gptq", "g_idx", lambda groups: groups + 1, "names a group that has no scale"),
        ("gptq", "bias", lambda bias: bias + 1, "has no place"),
    ],
)
def test_a_damaged_piece_is_named_with_its_file(name, suffix, change, cause, wide, tmp_path):
    folder, _ = write_quantized(wide, tmp_path, METHODS[name][0])
    edit(folder, suffix, change)
    with pytest.raises(StartupError, match=rf"model\.safetensors.* tensor '.*{DOWN}\.{suffix}' ?{cause}"):
        DirectModel(folder)


def test_a_cut_file_names_the_first_tensor_that_it_lacks(wide, tmp_path):
    path = write_quantized(wide, tmp_path, awq(64))[0] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(
        StartupError, match=r"model\.safetensors: tensor 'model\..*' ends at byte .* truncated"
    ):
        DirectModel(path.parent)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "format": "gemv_fast"}, "format 'gemv_fast'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend 'llm-awq'"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "format 'nvfp4"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "transform_config",
        ),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}},
            "sparsity_config",
        ),
    ],
)
def test_another_method_is_refused_by_name(settings, named, wide, tmp_path):
    config = json.loads((wide / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=rf"config\.json: quantization_config\.{named}"):
        DirectModel(tmp_path)
