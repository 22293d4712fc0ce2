"""Whatever is wrong with a checkpoint, loading stops with one line that names the file and the cause."""

import json
import math

import huggingface_hub
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from tests.support.cpu_kernels import cpu
from tests.support.direct_model import DirectModel
from tests.support.families import edited, modules_json
from tests.support.gguf_weights import as_type, write_gguf
from tests.support.processes import START_SECONDS, Service
from tests.support.tiny_models import load_reference
from tokenloom_common.failures import StartupError
from tokenloom_executor.models import memory

UP = "model.layers.1.mlp.up_proj.weight"


def assert_refused(folder, *words):
    with pytest.raises(StartupError) as caught:
        DirectModel(folder)
    message = str(caught.value)
    assert "\n" not in message
    assert all(word in message.replace(str(folder), "") for word in words), message


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' isn't supported, only"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic' isn't supported"),
        ("llama", {"rope_scaling": {"type": "ntk"}}, "'ntk' isn't supported"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor is missing"),
        ("llama", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("llama", {"hidden_size": "64"}, "hidden_size must be"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ("llama", {"num_key_value_heads": 3}, "doesn't divide"),
        ("llama", {"rms_norm_eps": math.nan}, "rms_norm_eps must be"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "long_factor must be"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"text_config": {"head_dim": 32}, "is_causal": False}, "is_causal"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(family, changes, cause, family_folder, tmp_path):
    assert_refused(edited(family_folder(family), tmp_path / "m", **changes), "config.json", cause)


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma3_text", "gpt2", "glm4_moe"])
def test_no_value_of_a_wrong_type_escapes_as_another_error(family, family_folder, tmp_path):
    folder = edited(family_folder(family), tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    refusals = 0
    for key in config:
        for value in ([[]], {"a": 1}, "x", -1):
            (folder / "config.json").write_text(json.dumps(config | {key: value}))
            try:
                DirectModel(folder, context_limit=16)
            except StartupError:
                refusals += 1
    assert refusals > 30


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: {k: w[k] for k in w if k != "lm_head.weight"}, "has no tensor 'lm_head.weight'"),
        (lambda w: w | {UP: w[UP][:-1]}, f"'{UP}' has shape [111, 64]"),
        (lambda w: w | {UP: w[UP].to(torch.int8)}, "has type I8"),
        (lambda w: w | {UP: w[UP].index_fill(0, torch.tensor(5), math.nan)}, "NaN"),
        (lambda w: w | {UP.replace("1", "2"): w[UP]}, "layers.2.mlp.up_proj.weight' has no place"),
    ],
)
def test_a_wrong_tensor_is_named(change, cause, family_folder, tmp_path):
    assert_refused(edited(family_folder("llama"), tmp_path / "m", tensors=change), "model.safetensors", cause)


@pytest.fixture
def shards(family_folder, tmp_path):
    load_reference(family_folder("llama")).save_pretrained(tmp_path, max_shard_size="100KB")
    return sorted(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(kept, shards, tmp_path):
    shards[1].write_bytes(shards[1].read_bytes()[:kept])
    assert_refused(tmp_path, shards[1].name, "truncated")


def test_the_executor_exits_with_one_line_that_names_the_shard(shards, tmp_path):
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    with Service("executor", tmp_path, "--log-level", "warning") as service:
        assert service.process.wait(START_SECONDS) == 1
        (line,) = service.log.splitlines()
    assert f"{shards[1]}: tensor " in line and "truncated" in line


def test_a_loaded_model_no_longer_depends_on_its_files(shards, tmp_path):
    direct = DirectModel(tmp_path)
    before = direct.logprobs()
    for shard in shards:
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size))
    assert torch.equal(direct.logprobs(), before)


def test_a_missing_shard_is_named(shards, tmp_path):
    shards[1].unlink()
    assert_refused(tmp_path, f"has no {shards[1].name}")


def test_an_index_cannot_name_a_file_elsewhere(shards, tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shards[0].name, f"../{tmp_path.name}/{shards[0].name}"))
    assert_refused(tmp_path, index.name, "beside it")


@pytest.mark.parametrize(("quantize", "size"), [("none", "1,536.0"), ("q4_0", "216.0")])
def test_a_model_too_large_for_the_machine_is_refused_with_both_sizes(
    quantize, size, family_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 3 << 30)
    folder = edited(family_folder("mixtral"), tmp_path / "m", intermediate_size=2**20, num_local_experts=1024)
    with pytest.raises(StartupError, match=rf"needs {size}\d GiB for its weights, and 3\.00 GiB of cpu"):
        DirectModel(folder, cpu(), random_weights=True, quantize=quantize)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_model_is_refused_only_if_its_tensors_exceed_the_free_memory(
    as_gguf, family_folder, tmp_path, monkeypatch
):
    folder = family_folder("mixtral")
    path = write_gguf(folder, tmp_path / "m.gguf") if as_gguf else folder
    size = sum(parameter.nbytes for parameter in load_reference(folder).parameters())
    monkeypatch.setattr(memory, "free_host_bytes", lambda: size)
    DirectModel(path, cpu())
    monkeypatch.setattr(memory, "free_host_bytes", lambda: size - 1)
    with pytest.raises(StartupError, match="for its weights"):
        DirectModel(path, cpu())


def test_a_gguf_is_measured_as_it_will_be_held_once_widened(family_folder, tmp_path, monkeypatch):
    path = write_gguf(family_folder("mixtral"), tmp_path / "m.gguf", as_type(GgmlType.Q4_1))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: path.stat().st_size)
    with pytest.raises(StartupError, match="for its weights"):
        DirectModel(path, cpu())


def test_pickled_weights_are_not_loaded(family_folder, tmp_path):
    folder = edited(family_folder("llama"), tmp_path / "m")
    torch.save(load_reference(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "no model.safetensors", "pickled")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_as_clean_json_does(encoding, shards, tmp_path):
    clean = DirectModel(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    resaved = DirectModel(tmp_path)
    assert torch.equal(resaved.logprobs(), clean.logprobs())
    assert resaved.model.config_digest == clean.model.config_digest


def test_broken_json_is_named(family_folder, tmp_path):
    folder = edited(family_folder("llama"), tmp_path / "m")
    (folder / "config.json").write_text('{"model_type": "llama",')
    assert_refused(folder, "config.json", "isn't valid JSON")


@pytest.mark.parametrize(
    ("mode", "last_module", "cause"),
    [
        ("cls_token", "Normalize", "the first token is for encoders"),
        ("mean_tokens", "LSTM", "modules.json: the module 'LSTM'"),
        ("mean_tokens", "Pooling", "its one Pooling"),
        ("mean_tokens", "Dense", "has no 2_Dense/config.json"),
    ],
)
def test_an_embedding_that_would_come_out_wrong_is_refused(mode, last_module, cause, family_folder, tmp_path):
    folder = edited(family_folder("qwen2"), tmp_path / "m")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    (folder / "modules.json").write_text(modules_json(last_module))
    assert_refused(folder, cause)


def test_weights_that_cannot_be_fetched_are_not_said_to_be_absent(family_folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    folder = edited(family_folder("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(DirectModel("some/model").logprobs(), DirectModel(folder).logprobs())
    (folder / "model.safetensors").unlink()
    assert_refused("some/model", "model.safetensors", "the hub is out of reach")
