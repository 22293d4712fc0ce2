"""Models from a hub of our own: revisions, outages, cut downloads, and single GGUF files."""

import json
import shutil
import time

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from structlog.testing import capture_logs

from tests.support.direct_model import DirectModel
from tests.support.mock_hub import REPO, MockHub
from tests.support.tiny_models import CHAT_TEMPLATE
from tokenloom_common import hub as hub_module
from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.text.loading import load_text

OUTAGES = [401, 403, 429, 503, "offline"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        hub.cache = tmp_path / "cache/models--org--repo"

        def fail(outage):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
            hub.status = 500 if outage == "offline" else outage

        hub.fail = fail
        yield hub


@pytest.fixture(scope="module")
def files(tiny_model):
    """With the chat template in a file of its own, as transformers now saves it."""
    found = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    config = json.loads(found["tokenizer_config.json"])
    del config["chat_template"]
    return found | {
        "tokenizer_config.json": json.dumps(config).encode(),
        "chat_template.jinja": CHAT_TEMPLATE.encode(),
    }


def start():
    """What both services read. Returns the fingerprint."""
    load_text(FrontendSettings(model=REPO))
    return DirectModel(REPO).model.fingerprint


def refusal(action, *arguments):
    with pytest.raises(StartupError) as caught:
        action(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def fill_cache(hub, way):
    """By a start, by `hf download`, or by a program that keeps no list of the files."""
    if way == "download":
        huggingface_hub.snapshot_download(REPO, endpoint=hub.endpoint, max_workers=1)
        return
    start()
    if way == "unlisted":
        shutil.rmtree(hub.cache / "listings")


def test_every_file_comes_from_one_commit_however_the_branch_moves(hub):
    hub.push({"a": b"old", "b": b"old"})
    first = ModelFiles(REPO)
    assert first.read_text("a") == "old"
    new = hub.push({"a": b"new", "b": b"new", "c": b"new"})
    hub.push({"a": b"proposed"}, "refs/pr/1")
    for files in first, ModelFiles(REPO):
        assert (files.read_text("b"), files.find("c")) == ("old", None)
    assert ModelFiles(REPO, new).read_text("a") == "new"
    assert ModelFiles(REPO, "refs/pr/1").read_text("a") == "proposed"
    fill_cache(hub, "download")
    assert (first.read_text("a"), ModelFiles(REPO).read_text("a")) == ("old", "new")


def test_a_wrong_name_or_revision_is_named(hub, tmp_path):
    hub.push({"config.json": b"{}"})
    assert "has no revision 'v9'" in refusal(ModelFiles, REPO, "v9")
    assert "has no revision 'ffff" in refusal(lambda: ModelFiles(REPO, "f" * 40).find("config.json"))
    assert "must be a branch" in refusal(ModelFiles, REPO, "../../x")
    assert "the hub doesn't know it" in refusal(ModelFiles, "org/other")
    assert "is on this machine" in refusal(ModelFiles, str(tmp_path), "main")
    hub.fail(503)
    hub.requests.clear()
    assert "the hub answered 503" in refusal(ModelFiles, REPO)
    assert len(hub.requests) == 1 + hub_module.LISTING_RETRIES


@pytest.mark.parametrize("way", ["start", "download", "unlisted"])
def test_a_cached_model_starts_whatever_the_hub_answers(hub, files, tiny_model, way):
    hub.push(files)
    fill_cache(hub, way)
    hub.requests.clear()
    for outage in OUTAGES:
        hub.fail(outage)
        assert start() == DirectModel(tiny_model).model.fingerprint
    assert bool(hub.requests) == (way == "unlisted")


@pytest.mark.parametrize("way", ["start", "download", "unlisted"])
@pytest.mark.parametrize("name", ["chat_template.jinja", "model.safetensors"])
def test_a_cache_that_lacks_a_file_names_it_and_starts_once_the_hub_is_back(hub, files, way, name):
    commit = hub.push(files)
    fill_cache(hub, way)
    (hub.cache / "snapshots" / commit / name).unlink()
    for outage in OUTAGES:
        hub.fail(outage)
        message = refusal(start)
        assert name in message and str(outage).upper() in message
    hub.fail(None)
    assert start()


def test_a_base_model_starts_in_an_outage(hub, files):
    hub.push({name: content for name, content in files.items() if name != "chat_template.jinja"})
    before = start()
    hub.fail(503)
    assert start() == before
    # Release 0.1.0 and transformers keep no list, but their asking for a file leaves a note of its absence.
    hub.fail(None)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(REPO, "chat_template.jinja")
    shutil.rmtree(hub.cache / "listings")
    hub.fail(503)
    assert start() == before


def test_a_cut_download_is_tried_again_and_never_started_from(hub, files):
    hub.push(files)
    hub.cuts["model.safetensors"] = 1000
    assert "lacks model.safetensors in the cache, and fetching from the hub failed" in refusal(start)
    assert hub.downloads.count("model.safetensors") > 2
    hub.fail(503)
    assert "lacks model.safetensors" in refusal(start)
    hub.fail(None)
    hub.cuts["model.safetensors"] = 2
    assert ModelFiles(REPO).require("model.safetensors").read_bytes() == files["model.safetensors"]


def test_a_download_logs_its_progress_where_no_bar_can_be_drawn(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10**6)
    hub.push({"large": bytes(4 * 10**6)})
    with capture_logs() as lines:
        ModelFiles(REPO).require("large")
    assert {(line.get("megabytes"), line.get("percent")) for line in lines} >= {(1, 25), (3, 75)}


@pytest.fixture
def ggufs(hub, tmp_path, monkeypatch):
    """Each model's `general.name` is its file's stem."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "files"
    (folder / "Q6_K").mkdir(parents=True)
    whole = ["m-Q4_K_M", "m-Q4_K_S", "m.bf16", "m.f16", "mmproj-f16", "m-Q8_0", "a-Q2_K", "b-Q2_K"]
    for stem, per_part in [*((stem, 0) for stem in whole), ("Q6_K/m-Q6_K", 1), ("m-Q8_0", 1)]:
        writer = gguf.GGUFWriter(folder / f"{stem}.gguf", "llama", split_max_tensors=per_part)
        writer.add_name(stem)
        for name in "ab":
            writer.add_tensor(name, np.zeros(8, "float32"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    hub.push({path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.gguf")})


SPLIT = [f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("choice", "stem", "fetched"),
    [
        (":Q4_K_M", "m-Q4_K_M", ["m-Q4_K_M.gguf"]),
        (":F16", "m.f16", ["m.f16.gguf"]),
        (":q8_0", "m-Q8_0", ["m-Q8_0.gguf"]),
        ("/a-Q2_K.gguf", "a-Q2_K", ["a-Q2_K.gguf"]),
        (":Q6_K", "Q6_K/m-Q6_K", SPLIT),
        (f"/{SPLIT[1]}", "Q6_K/m-Q6_K", SPLIT),
    ],
)
def test_only_the_chosen_gguf_is_downloaded_with_all_its_parts(hub, ggufs, choice, stem, fetched):
    for outage in None, 503:
        hub.fail(outage)
        files = ModelFiles(REPO + choice)
        assert files.gguf.metadata["general.name"] == stem
        assert len(files.content_hashes()) == len(fetched)
        shutil.rmtree(hub.cache / "listings", ignore_errors=True)
    assert hub.downloads == fetched


def test_a_gguf_that_is_absent_or_ambiguous_gets_the_choices(hub, ggufs):
    for choice in ":Q4_K", ":", "/none.gguf":
        assert "m-Q4_K_M.gguf, m-Q4_K_S.gguf" in refusal(ModelFiles, REPO + choice)
    assert "several files of Q2_K: name one of a-Q2_K.gguf, b-Q2_K.gguf" in refusal(
        ModelFiles, f"{REPO}:Q2_K"
    )
    assert "has no config.json: name one of" in refusal(DirectModel, REPO)
    assert hub.downloads == []
    hub.requests.clear()
    assert "No such file" in refusal(ModelFiles, "files/Q6_K/typo.gguf")
    assert hub.requests == []
