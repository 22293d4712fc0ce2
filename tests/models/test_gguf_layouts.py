"""The other ways in which llama.cpp's converter, now or earlier, lays out the same model."""

import re

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from tests.support.direct_model import DirectModel, expected_logprobs, gap
from tests.support.families import rope, write_family
from tests.support.gguf_weights import EXPRESSIBLE, as_type, write_gguf
from tests.support.tiny_models import load_reference
from tokenloom_common.failures import StartupError


def rewritten(source, path, change, metadata=None):
    """`change` edits a dict from each tensor's name to its type and data."""
    reader = gguf.GGUFReader(source)
    out = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    values = {
        key: field.contents() for key, field in reader.fields.items() if not re.match(r"GGUF|general", key)
    }
    for key, value in (values | (metadata or {})).items():
        out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: (tensor.tensor_type, tensor.data) for tensor in reader.tensors}
    change(tensors)
    for name, (kind, data) in tensors.items():
        out.add_tensor(name, data, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def joining(parts, whole, axis):
    def change(tensors):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            kinds, arrays = zip(*(tensors.pop(name.replace(parts[0], part)) for part in parts), strict=True)
            tensors[name.replace(parts[0], whole)] = kinds[0], np.concatenate(arrays, axis)

    return change


def one_by_one(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        kind, stack = tensors.pop(name)
        tensors |= {name.replace("_exps", f".{n}"): (kind, matrix) for n, matrix in enumerate(stack)}


def with_extra_layer(tensors):
    tensors["blk.2.nextn.eh_proj.weight"] = GgmlType.F32, np.ones((4, 4), np.float32)


FUSED_QKV = joining(["attn_q", "attn_k", "attn_v"], "attn_qkv", 0)
LAYOUTS = {
    "fused qkv with interleaved rows": ("granitemoe", FUSED_QKV, None),
    "fused qkv with biases": ("glm4_moe", FUSED_QKV, None),
    "fused gate and up": ("gpt_oss", joining(["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", 1), None),
    "experts one by one": ("mixtral", one_by_one, None),
    "a layer that predicts further tokens": (
        "glm4_moe",
        with_extra_layer,
        {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1},
    ),
}


def quantized_gguf(family, tmp_path):
    folder = write_family(tmp_path / "twin", family, **EXPRESSIBLE.get(family, {}))
    return write_gguf(folder, tmp_path / "usual.gguf", as_type(GgmlType.Q8_0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_gives_the_same_model(layout, tmp_path):
    family, change, metadata = LAYOUTS[layout]
    usual = quantized_gguf(family, tmp_path)
    other = rewritten(usual, tmp_path / "other.gguf", change, metadata)
    assert len(gguf.GGUFReader(other).tensors) != len(gguf.GGUFReader(usual).tensors)
    assert torch.equal(DirectModel(other).logprobs(), DirectModel(usual).logprobs())


@pytest.mark.parametrize(
    ("family", "changes", "metadata"),
    [
        ("granite", {}, {"granite.attention.head_count_kv": [2, 2]}),
        (
            "smollm3",
            {"no_rope_layers": [0, 1, 0, 1]},
            {"smollm3.attention.rope_pattern": [False, True, False, True]},
        ),
        ("qwen2", rope("qwen2", truncate=False), {"qwen2.rope.scaling.yarn_truncate": False}),
        ("gpt_oss", rope("gpt_oss", truncate=True), {"gpt-oss.rope.scaling.yarn_truncate": True}),
    ],
)
def test_keys_that_only_newer_converters_write_are_honoured(family, changes, metadata, tmp_path):
    twin = write_family(tmp_path / "twin", family, **EXPRESSIBLE.get(family, {}), **changes)
    path = write_gguf(twin, tmp_path / "model.gguf", metadata=metadata)
    assert gap(DirectModel(path).logprobs(), expected_logprobs(load_reference(twin))) < 1e-3


def test_missing_experts_are_named_as_the_file_would_name_them(tmp_path):
    usual = quantized_gguf("mixtral", tmp_path)
    path = rewritten(usual, tmp_path / "bad.gguf", lambda tensors: tensors.pop("blk.1.ffn_up_exps.weight"))
    with pytest.raises(StartupError, match=r"has no tensor 'blk\.1\.ffn_up_exps\.weight'"):
        DirectModel(path)
