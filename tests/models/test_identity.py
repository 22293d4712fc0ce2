import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from tests.support.direct_model import DirectModel
from tests.support.processes import wait_until
from tests.support.toy_runner import Rig, ToyRunner
from tokenloom_common import file_hashes, logs
from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.models.identity import arithmetic
from tokenloom_executor.running.interface import ModelFacts
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.reference import ReferenceKernels


def fingerprint(path, **settings):
    return DirectModel(path, **settings).model.fingerprint


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes), encoding="utf-8-sig")


def test_a_copy_with_a_resaved_config_and_a_shorter_context_is_the_same_model(tiny_model, copy):
    configure(copy)
    assert fingerprint(copy, context_limit=64) == fingerprint(tiny_model)


def test_one_weight_the_config_and_the_number_format_each_change_the_fingerprint(copy):
    seen = [fingerprint(copy), fingerprint(copy, quantize="q8_0"), fingerprint(copy, random_weights=True)]
    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][37, 5] += 0.001
    save_file(tensors, copy / "model.safetensors")
    seen.append(fingerprint(copy))
    configure(copy, rms_norm_eps=0.01)
    seen.append(fingerprint(copy))
    assert len(set(seen)) == 5


def test_a_config_in_a_subfolder_is_covered_too(copy):
    pooling, seen = copy / "1_Pooling/config.json", set()
    pooling.parent.mkdir()
    for mode in "mean_tokens", "lasttoken":
        pooling.write_text(json.dumps({f"pooling_mode_{mode}": True}))
        seen.add(fingerprint(copy))
    assert len(seen) == 2


def test_a_context_that_picks_other_frequencies_is_another_model(copy):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 128}
    configure(copy, rope_parameters={"rope_type": "longrope", "rope_theta": 10000.0, **factors})
    short, long, longer = (fingerprint(copy, context_limit=length) for length in (128, 256, 512))
    assert short != long == longer


def test_the_arithmetic_names_the_kernels_the_cache_type_and_the_ranks(tiny_model):
    model = DirectModel(tiny_model).model
    seen = [arithmetic(model)]
    for name, value in ("name", "cpu"), ("variant", "bf16"), ("cache_dtype", "float8"):
        setattr(model.scope.kernels, name, value)
        seen.append(arithmetic(model))
    seen.append(arithmetic(DirectModel(tiny_model, ReferenceKernels(), shard=Shard(0, 2)).model))
    assert len(set(seen)) == 5


def test_both_identities_head_the_caches_keys(monkeypatch):
    heads, page = set(), PrefixKeys.page
    monkeypatch.setattr(
        PrefixKeys, "page", lambda keys, *rest: heads.add(keys._chain[0]) or page(keys, *rest)
    )
    for weights, sums in ("a", "x"), ("a", "x"), ("b", "x"), ("a", "y"):
        monkeypatch.setattr(ToyRunner, "facts", ModelFacts(fingerprint=weights, arithmetic=sums))
        Rig(ToyRunner()).run(list(range(3, 40)), 1)
    assert len(heads) == 3


def test_a_slow_step_logs_that_it_goes_on(monkeypatch):
    monkeypatch.setattr(logs, "PROGRESS_SECONDS", 0.001)
    with capture_logs() as lines, logs.progress_lines("hashing weights", file="f"):
        wait_until(lambda: len(lines) > 1)
    assert (lines[0]["event"], lines[0]["file"]) == ("hashing weights", "f")


def test_a_large_file_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_hashes, "MIN_REMEMBERED_BYTES", 1)
    reads, read = [], file_hashes._read_hash
    monkeypatch.setattr(file_hashes, "_read_hash", lambda path: reads.append(path) or read(path))
    path = tmp_path / "weights"
    path.write_bytes(b"abc")
    assert {file_hashes.file_hash(path)[:8] for _ in range(3)} == {"ba7816bf"}
    assert len(reads) == 1

    (note,) = (tmp_path / "cache/tokenloom/hashes").iterdir()
    note.write_text(note.read_text()[:-5])
    assert file_hashes.file_hash(path).endswith("f20015ad")

    # As `cp -p` of a fine-tune would leave it.
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"abd")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_hashes.file_hash(path)[:8] == "a52d159f"


def test_weights_that_are_replaced_while_they_load_get_no_fingerprint(copy):
    files = ModelFiles(str(copy))
    files.require("model.safetensors").write_bytes(b"other")
    with pytest.raises(StartupError, match="changed while the model was loading"):
        files.content_hashes()
