"""Quantized files, --quantize and --random-weights."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from structlog.testing import capture_logs
from transformers import AutoModelForCausalLM

from tests.support.direct_model import DirectModel, expected_logprobs, gap
from tests.support.gguf_weights import as_type, rounded_to_q8_0, write_gguf
from tests.support.tiny_models import load_reference, write_model
from tests.support.tools import output_of, tool
from tokenloom_common.failures import StartupError
from tokenloom_common.gguf_file import read_gguf
from tokenloom_executor.models.loading import ModelSource
from tokenloom_executor.weights.checkpoint import Part
from tokenloom_executor.weights.gguf_types import list_tensor, read_part
from tokenloom_executor.weights.quantization import to_floats
from tokenloom_kernels.blocks import dequantize
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.synthetic import random_blocks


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


NATIVE = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]


def as_random_blocks(choose):
    """Only llama.cpp can quantize to most types. `choose` gives a tensor's type from its name."""
    generator = torch.Generator().manual_seed(0)

    def encode(name, matrix):
        return GgmlType[choose(name)], random_blocks(
            *matrix.shape, WeightFormat[choose(name)], generator
        ).numpy()

    return encode


def twin_of(path, folder, tmp_path):
    """The same file in float32, by the gguf package's dequantization."""
    stored = {
        each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors
    }
    return write_gguf(folder, tmp_path / "twin.gguf", lambda name, _: (GgmlType.F32, stored[name]))


@pytest.mark.parametrize("name", NATIVE)
def test_each_type_means_what_it_does_in_the_gguf_package(name):
    blocks = random_blocks(40, 512, WeightFormat[name], torch.Generator().manual_seed(0))
    assert np.array_equal(
        dequantize(blocks, WeightFormat[name]), gguf.dequantize(blocks.numpy(), GgmlType[name])
    )


@pytest.mark.parametrize("name", NATIVE)
def test_a_model_in_each_type_stays_in_it_and_matches_transformers(name, wide, tmp_path):
    path = write_gguf(wide, tmp_path / "model.gguf", as_random_blocks(lambda _: name))
    direct = DirectModel(path, WatchedKernels())
    assert direct.kernels.formats == [WeightFormat[name]] * 10
    assert (
        gap(direct.logprobs(), expected_logprobs(dequantized_by_transformers(twin_of(path, wide, tmp_path))))
        < 1e-3
    )


def test_q_k_and_v_each_keep_a_type_of_their_own(tmp_path):
    folder, kinds = (
        write_model(tmp_path / "model", "qwen2", hidden_size=256, intermediate_size=256),
        {"k": "Q5_0", "v": "Q6_K"},
    )
    encode = as_random_blocks(
        lambda name: kinds.get(name.removesuffix(".weight").rpartition("attn_")[2], "Q4_K")
    )
    path = write_gguf(folder, tmp_path / "model.gguf", encode)
    direct = DirectModel(path, WatchedKernels())
    assert {format.name for format in direct.kernels.formats} == {"Q4_K", "Q5_0", "Q6_K"}
    assert gap(direct.logprobs(), DirectModel(twin_of(path, folder, tmp_path)).logprobs()) < 1e-3


def test_a_ranks_share_of_a_row_may_end_inside_a_k_quants_block(wide, tmp_path):
    path = write_gguf(wide, tmp_path / "model.gguf", as_random_blocks(lambda _: "Q4_K"))
    stored, rows = list_tensor(read_gguf(path), "blk.0.ffn_down.weight"), torch.tensor([9, 2, 3])
    whole = to_floats(read_part(stored, 256, Part(rows, range(256))))
    share = read_part(stored, 256, Part(rows, range(128, 256)))
    assert np.array_equal(share.data, gguf.quantize(whole[:, 128:].numpy(), GgmlType.Q8_0))
    with pytest.raises(StartupError, match=r"ffn_down.* can't be cut by --tensor-parallel"):
        read_part(stored, 256, Part(rows, range(16)))


# Where each type's block keeps its float16 scales.
SCALES_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q4_1": [0, 2], "IQ3_S": [0]}


@pytest.mark.parametrize("name", SCALES_AT)
def test_rarer_types_are_held_as_the_nearest_q8_0_with_one_line_in_the_log(name, wide, tmp_path):
    kind, draw = GgmlType[name], np.random.default_rng(0)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def encode(_, matrix):
        blocks = draw.integers(0, 256, (matrix.size // block_size, block_bytes), np.uint8)
        scales, columns = blocks.view(np.float16), [at // 2 for at in SCALES_AT[name]]
        scales[:, columns] = 1
        scales[:, columns] = 0.05 / gguf.dequantize(blocks, kind).std()
        return kind, blocks.reshape(len(matrix), -1)

    path = write_gguf(wide, tmp_path / "model.gguf", encode)
    with capture_logs() as lines:
        direct = DirectModel(path, WatchedKernels())
    assert [line["stored_as"] for line in lines if line["event"] == "widening weights"] == [name]
    assert direct.kernels.formats == [WeightFormat.Q8_0] * 10
    expected = expected_logprobs(
        rounded_to_q8_0(dequantized_by_transformers(twin_of(path, wide, tmp_path)), lambda _: True)
    )
    assert gap(direct.logprobs(), expected) < 1e-3


def test_a_q4_k_m_file_from_llama_cpp_matches_transformers(wide, tmp_path):
    source, path = write_gguf(wide, tmp_path / "f32.gguf"), tmp_path / "q4_k_m.gguf"
    output_of(tool("llama-quantize"), source, path, "Q4_K_M")
    direct = DirectModel(path, WatchedKernels())
    assert set(direct.kernels.formats) == {WeightFormat.Q4_K, WeightFormat.Q6_K}
    assert gap(direct.logprobs(), expected_logprobs(dequantized_by_transformers(path))) < 1e-3


@pytest.mark.parametrize(
    ("name", "at", "damage"), [("Q4_K", 2, b"\0\x7c"), ("Q6_K", 208, b"\1\x7e"), ("MXFP4", 0, b"\xff")]
)
def test_a_scale_that_is_not_finite_names_its_tensor(name, at, damage, wide, tmp_path):
    path = write_gguf(wide, tmp_path / "model.gguf", as_random_blocks(lambda _: name))
    with path.open("r+b") as file:
        file.seek(read_gguf(path).tensors["blk.1.ffn_up.weight"].offset + at)
        file.write(damage)
    with pytest.raises(StartupError, match=r"model.gguf: tensor 'blk.1.ffn_up.weight' holds NaN or infinity"):
        DirectModel(path)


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
