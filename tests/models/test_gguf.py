"""GGUF files against their safetensors twins, and damaged ones."""

import random
import struct

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from tests.support.direct_model import DirectModel, expected_logprobs, gap
from tests.support.families import YARN, write_family
from tests.support.gguf_weights import EXPRESSIBLE, GGUF_FAMILIES, as_type, write_gguf
from tests.support.tiny_models import load_reference
from tests.support.tools import output_of, tool
from tokenloom_common.failures import StartupError
from tokenloom_common.gguf_file import read_gguf


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_matches_its_safetensors_twin(family, tmp_path):
    folder = write_family(tmp_path / "twin", family, **EXPRESSIBLE.get(family, {}))
    path = write_gguf(folder, tmp_path / "model.gguf")
    assert ("rope_freqs.weight" in read_gguf(path).tensors) == (family in ("llama", "gemma4_text"))
    assert gap(DirectModel(path).logprobs(), expected_logprobs(load_reference(folder))) < 1e-3


def test_yarns_attention_factor_follows_from_its_factor_whatever_the_file_says(tmp_path):
    folder = write_family(tmp_path / "twin", "qwen3", rope_scaling=YARN | {"factor": 4.0})
    path = write_gguf(
        folder, tmp_path / "model.gguf", metadata={"qwen3.rope.scaling.yarn_attn_factor": 0.878}
    )
    assert gap(DirectModel(path).logprobs(), expected_logprobs(load_reference(folder))) < 1e-3


@pytest.fixture(scope="module")
def sound(family_folder, tmp_path_factory):
    return write_gguf(family_folder("llama"), tmp_path_factory.mktemp("gguf") / "sound.gguf")


def test_the_header_reads_as_the_gguf_package_reads_it(sound):
    ours, theirs = read_gguf(sound), gguf.GGUFReader(sound)
    assert ours.metadata == {k: field.contents() for k, field in theirs.fields.items() if k[:5] != "GGUF."}
    listed = {t.name: (tuple(t.shape[::-1]), t.tensor_type, t.data_offset) for t in theirs.tensors}
    assert {name: (t.shape, t.ggml_type, t.offset) for name, t in ours.tensors.items()} == listed


def overwritten(after, skip, code, value):
    def damage(data):
        struct.pack_into(code, data, data.index(after) + len(after) + skip, value)
        return data

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "isn't a GGUF file"),
        (lambda data: b"version https://git-lfs", "isn't a GGUF file"),
        (lambda data: data[:2000], "header claims"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (overwritten(b"GGUF", 0, "<I", 1), "version is 1"),
        (overwritten(b"GGUF", 4, "<Q", 2**60), f"claims {2**60} tensors"),
        (overwritten(b"GGUF", 20, "<Q", 2**63), f"claims a string of {2**63} bytes"),
        (overwritten(b"tokenizer.ggml.tokens", 8, "<Q", 2**40), f"claims {2**40} strings"),
        (overwritten(b"tokenizer.ggml.token_type", 8, "<Q", 2**61), f"claims {2**61} numbers"),
        (overwritten(b"blk.0.ffn_up.weight", 4, "<Q", 2**40), "'blk.0.ffn_up.weight' ends at"),
        (overwritten(b"blk.0.ffn_up.weight", 4, "<Q", 32), r"has shape \[112, 32\]"),
        (overwritten(b"blk.0.ffn_up.weight", 20, "<I", GgmlType.IQ1_S), "unsupported type IQ1_S"),
        (overwritten(b"blk.0.ffn_up.weight", 20, "<I", 999), "unsupported type 999"),
        (overwritten(b"blk.0.ffn_down.weight", 20, "<I", GgmlType.Q8_0), "whole blocks"),
        (
            lambda data: data.replace(b"blk.1.attn_v.weight", b"blk.1.attn_x.weight"),
            "no tensor 'blk.1.attn_v",
        ),
    ],
)
def test_a_damaged_gguf_is_named_with_the_cause(damage, cause, sound, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(damage(bytearray(sound.read_bytes())))
    with pytest.raises(StartupError, match=rf"bad\.gguf.*{cause}"):
        DirectModel(tmp_path / "bad.gguf")


def test_random_damage_to_the_header_raises_nothing_else(sound, tmp_path):
    data, draw, refusals = sound.read_bytes(), random.Random(0), 0
    tokenizer = range(data.index(b"tokenizer.ggml.model"), data.index(b"rope_freqs.weight") - 8)
    places = [at for at in range(read_gguf(sound).tensors["rope_freqs.weight"].offset) if at not in tokenizer]
    for at in draw.sample(places, 300):
        (tmp_path / "bad.gguf").write_bytes(data[:at] + draw.randbytes(1) + data[at + 1 :])
        try:
            DirectModel(tmp_path / "bad.gguf", context_limit=16)
        except StartupError:
            refusals += 1
    assert refusals > 200


@pytest.mark.parametrize(
    "metadata",
    [
        {"general.architecture": "mamba"},
        {"general.type": "adapter"},
        {"llama.expert_gating_func": 4},
        {"llama.rope.scaling.type": "dynamic"},
        {"llama.rope.dimension_count": 8},
        {"llama.rope.scaling.attn_factor": 2.0},
        {"split.count": 3},
    ],
    ids=lambda metadata: next(iter(metadata)),
)
def test_an_unsupported_gguf_is_refused_by_name(metadata, family_folder, tmp_path):
    with pytest.raises(StartupError, match=rf"odd\.gguf: {next(iter(metadata))}"):
        DirectModel(write_gguf(family_folder("llama"), tmp_path / "odd.gguf", metadata=metadata))


def test_a_missing_gguf_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(StartupError, match=r"none\.gguf can't be read: No such file"):
        DirectModel(tmp_path / "none.gguf")


@pytest.mark.parametrize(("kind", "dtype"), [(GgmlType.F16, torch.float16), (GgmlType.BF16, torch.bfloat16)])
def test_sixteen_bit_files_hold_the_same_weights(kind, dtype, tmp_path):
    folder = write_family(tmp_path / "twin", "qwen3", dtype=dtype)
    path = write_gguf(folder, tmp_path / "model.gguf", as_type(kind))
    assert gap(DirectModel(path).logprobs(), DirectModel(folder).logprobs()) < 1e-4


@pytest.fixture
def parts(sound, tmp_path):
    output_of(tool("llama-gguf-split"), "--split-max-tensors", 8, sound, tmp_path / "split")
    return sorted(tmp_path.glob("split-*"))


def test_a_split_gguf_is_the_same_model_from_any_of_its_parts(parts, sound):
    assert len(parts) > 2
    whole = DirectModel(sound).logprobs()
    assert all(torch.equal(DirectModel(part).logprobs(), whole) for part in (parts[0], parts[-1]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda parts: parts[1].unlink(), "can't be read: No such file"),
        (lambda parts: parts[1].write_bytes(parts[1].read_bytes()[:-100]), "tensor 'blk.* truncated"),
        (lambda parts: parts[1].write_bytes(parts[2].read_bytes()), "split.no"),
    ],
)
def test_a_damaged_part_is_named(damage, cause, parts):
    damage(parts)
    with pytest.raises(StartupError, match=f"{parts[1].name}.*{cause}"):
        DirectModel(parts[0])
