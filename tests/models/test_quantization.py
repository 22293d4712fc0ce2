"""Quantized files, --quantize and --random-weights."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from transformers import AutoModelForCausalLM

from tests.support.direct_model import DirectModel, expected_logprobs, gap
from tests.support.gguf_weights import as_type, write_gguf
from tests.support.tiny_models import load_reference, write_model
from tests.support.tools import output_of, tool
from tokenloom_common.failures import StartupError
from tokenloom_executor.models.loading import ModelSource
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.reference import ReferenceKernels


class WatchedKernels(ReferenceKernels):
    """Notes the formats that it is handed."""

    def __init__(self):
        super().__init__()
        self.formats = []

    def pack_blocks(self, blocks, format, bias=None):
        self.formats.append(format)
        return super().pack_blocks(blocks, format, bias)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A K-quant's block is 256 wide."""
    return write_model(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=256)


def dequantized_by_transformers(path):
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return model.eval()


def rounded_to_q8_0(model, wanted):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and wanted(name):
            blocks = gguf.quantize(parameter.detach().numpy(), GgmlType.Q8_0)
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, GgmlType.Q8_0))
    return model


@pytest.mark.parametrize(
    ("kind", "held_as"),
    [
        (GgmlType.Q8_0, WeightFormat.Q8_0),
        (GgmlType.Q4_0, WeightFormat.Q4_0),
        (GgmlType.Q5_0, WeightFormat.Q8_0),
    ],
)
def test_simple_blocks_stay_quantized_and_lose_nothing(kind, held_as, wide, tmp_path):
    path = write_gguf(wide, tmp_path / "model.gguf", as_type(kind))
    direct = DirectModel(path, WatchedKernels())
    assert direct.kernels.formats == [held_as] * 10
    assert gap(direct.logprobs(), expected_logprobs(dequantized_by_transformers(path))) < 1e-3


def test_q_k_and_v_may_each_have_another_type(wide, tmp_path):
    def encode(name, matrix):
        kind = GgmlType.Q5_0 if "attn_k" in name else GgmlType.Q8_0 if "attn_v" in name else GgmlType.Q4_0
        return as_type(kind)(name, matrix)

    path = write_gguf(wide, tmp_path / "model.gguf", encode)
    assert gap(DirectModel(path).logprobs(), expected_logprobs(dequantized_by_transformers(path))) < 1e-3


# Where each type's block keeps its float16 scales.
SCALES_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
SCALES_AT |= {"Q4_1": [0, 2], "Q5_1": [0, 2], "IQ4_NL": [0], "IQ4_XS": [0]}


@pytest.mark.parametrize("name", SCALES_AT)
def test_other_types_are_held_as_the_nearest_q8_0(name, wide, tmp_path):
    """Only llama.cpp can quantize to these, so the blocks are random ones of a sane scale."""
    kind, draw = GgmlType[name], np.random.default_rng(0)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def encode(_, matrix):
        blocks = draw.integers(0, 256, (matrix.size // block_size, block_bytes), np.uint8)
        scales, columns = blocks.view(np.float16), [at // 2 for at in SCALES_AT[name]]
        scales[:, columns] = 1
        scales[:, columns] = 0.05 / gguf.dequantize(blocks, kind).std()
        return kind, blocks.reshape(len(matrix), -1)

    path = write_gguf(wide, tmp_path / "model.gguf", encode)
    direct = DirectModel(path, WatchedKernels())
    assert direct.kernels.formats == [WeightFormat.Q8_0] * 10
    expected = expected_logprobs(rounded_to_q8_0(dequantized_by_transformers(path), lambda _: True))
    assert gap(direct.logprobs(), expected) < 1e-3


def test_a_q4_k_m_file_from_llama_cpp_loads(wide, tmp_path):
    source, path = write_gguf(wide, tmp_path / "f32.gguf"), tmp_path / "q4_k_m.gguf"
    output_of(tool("llama-quantize"), source, path, "Q4_K_M")
    assert {GgmlType.Q4_K, GgmlType.Q6_K} <= {tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
    expected = expected_logprobs(rounded_to_q8_0(dequantized_by_transformers(path), lambda _: True))
    assert gap(DirectModel(path).logprobs(), expected) < 1e-3


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantizing_at_load_equals_a_quantized_file(format, wide, tmp_path):
    def encode(name, matrix):
        return as_type(GgmlType[format.upper()] if name.startswith("blk") else GgmlType.Q8_0)(name, matrix)

    direct = DirectModel(wide, WatchedKernels(), quantize=format)
    path = write_gguf(wide, tmp_path / "model.gguf", encode)
    assert direct.kernels.formats == [WeightFormat.Q8_0] * 2 + [WeightFormat(format)] * 8
    assert gap(direct.logprobs(), expected_logprobs(dequantized_by_transformers(path))) < 1e-3
    with pytest.raises(StartupError, match="already quantized"):
        DirectModel(path, quantize=format)


def test_a_matrix_that_is_not_whole_blocks_stays_in_floats(tiny_model):
    expected = rounded_to_q8_0(load_reference(tiny_model), lambda name: "down_proj" not in name)
    assert gap(DirectModel(tiny_model, quantize="q8_0").logprobs(), expected_logprobs(expected)) < 1e-3


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_random_weights_need_only_a_config_and_repeat(family, family_folder, tmp_path):
    shutil.copy(family_folder(family) / "config.json", tmp_path)
    first, second = (DirectModel(tmp_path, random_weights=True).logprobs() for _ in range(2))
    assert torch.equal(first, second)
    assert first.isfinite().all() and len(first.argmax(-1).unique()) > 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_checkpoints_type_is_known_without_its_weights(dtype, tmp_path):
    (write_model(tmp_path, dtype=dtype) / "model.safetensors").unlink()
    assert ModelSource(str(tmp_path)).dtype is dtype


def test_gemma_never_asks_for_float16_which_its_activations_overflow(tmp_path):
    folder = write_model(tmp_path / "twin", "gemma3_text", torch.float16)
    for model in (folder, write_gguf(folder, tmp_path / "model.gguf", as_type(GgmlType.F16))):
        assert ModelSource(str(model)).dtype is torch.bfloat16
