"""Installs outside the checkout, and what each install depends on."""

import ast
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tokenloom
from tests.support.processes import START_SECONDS, free_port
from tests.support.tools import ROOT, output_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PIP = [sys.executable, "-m", "pip"]


def group(name):
    entries = PROJECT["dependency-groups"][name]
    return {item for e in entries for item in ([e] if isinstance(e, str) else group(e["include-group"]))}


def test_a_plain_install_is_both_services_groups():
    assert set(PROJECT["project"]["dependencies"]) == group("frontend") | group("executor")
    assert set(PROJECT["project"]["optional-dependencies"]["cuda"]) == group("cuda")
    assert PROJECT["project"]["version"] == tokenloom.__version__


def with_dependencies(requirements, found):
    for requirement in map(Requirement, requirements):
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found.add(name)
            with_dependencies(importlib.metadata.requires(name) or [], found)
    return found


@pytest.mark.parametrize(
    ("name", "folders"), [("frontend", ["services/frontend"]), ("executor", ["services/executor", "kernels"])]
)
def test_an_image_holds_all_that_its_service_imports(name, folders):
    installed = with_dependencies(group(name), set())
    owners = importlib.metadata.packages_distributions()
    held = {module for module, names in owners.items() if installed & set(map(canonicalize_name, names))}
    imported = set()
    for path in (
        path
        for folder in [*folders, "sdk/tokenloom", "common", "cli"]
        for path in (ROOT / folder).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    outside = {module for module in imported - sys.stdlib_module_names if not module.startswith("tokenloom")}
    optional = {"matplotlib", "cupy", "uvloop"} if name == "executor" else {"matplotlib"}
    assert outside - held <= optional
    assert ("torch" in installed) == (name == "executor")


def test_an_image_is_built_from_all_that_the_wheel_needs():
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
    project, setuptools = PROJECT["project"], PROJECT["tool"]["setuptools"]
    needed = ["pyproject.toml", "constraints.txt", project["readme"], *project["license-files"]]
    needed += setuptools["package-dir"].values()
    needed += [path for paths in setuptools["data-files"].values() for path in paths]
    covering = [{entry for entry in admitted if Path(path).is_relative_to(entry)} for path in needed]
    assert all(covering) and set().union(*covering) == admitted


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that builds leave nothing in ours."""
    folder = tmp_path_factory.mktemp("repository")
    for name in output_of("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], [*author, "commit", "-m", "copy"]:
        output_of("git", *command, cwd=folder)
    return folder


def new_environment(folder):
    """Returns its pip command and its site-packages."""
    venv.create(folder)
    return [*PIP, "--python", folder / "bin/python"], next(folder.glob("lib/*/site-packages"))


# Each new copy would compile the CPU kernels again, and once shows that they can be.
@pytest.mark.parametrize(("source", "kernels"), [("wheel", "auto"), ("git", "reference")])
def test_an_installed_copy_is_whole_and_serves(repository, tiny_model, tmp_path, source, kernels):
    pip, packages = new_environment(tmp_path / "env")
    target = f"git+file://{repository}"
    if source == "wheel":
        output_of(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, repository)
        [target] = tmp_path.glob("*.whl")
    # Lends the dependencies, torch above all. Our own .pth files, and so the checkout, stay out.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    output_of(
        *pip, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", target, cwd=tmp_path
    )

    for package, folder in PROJECT["tool"]["setuptools"]["package-dir"].items():
        names = output_of("git", "ls-files", cwd=repository / folder).splitlines()
        assert names and [name for name in names if not (packages / package / name).is_file()] == []
    assert (tmp_path / "env/share/tokenloom/protos/tokenloom/v1/inference.proto").is_file()
    assert (tmp_path / "env/share/tokenloom/protos/google/rpc/error_info.proto").is_file()

    port = free_port()
    flags = ["--model", tiny_model, "--port", str(port), "--kernels", kernels, "--kv-pages", "8"]
    with subprocess.Popen([tmp_path / "env/bin/tokenloom", "up", *flags], cwd=tmp_path) as up:
        try:
            with tokenloom.Client(f"127.0.0.1:{port}") as client:
                client.wait_until_ready(START_SECONDS)
                assert len(client.generate("the", max_tokens=3, ignore_eos=True).choices[0].token_ids) == 3
        finally:
            up.terminate()


def test_the_client_alone_works_on_the_oldest_grpc_and_brings_no_torch(repository, smol_stack, tmp_path):
    pip, packages = new_environment(tmp_path / "env")
    needs = tomllib.loads((repository / "sdk/pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [need.replace(">=", "==") + ".*" for need in needs]
    output_of(*pip, "install", "--no-compile", f"git+file://{repository}#subdirectory=sdk", *oldest)
    installed = {Path(path).name.split("-")[0] for path in packages.glob("*.dist-info")}
    assert installed == {
        "tokenloom_client",
        "grpcio",
        "grpcio_status",
        "protobuf",
        "googleapis_common_protos",
    }
    output = output_of(
        tmp_path / "env/bin/python", ROOT / "examples/basic.py", smol_stack.address, cwd=tmp_path
    )
    assert "Paris" in output and "refused: BAD_FIELD" in output
