import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenloom_kernels
from tokenloom_kernels.cpu.build import build, cache_folder, load

PACKAGE = Path(tokenloom_kernels.__file__).parent


def doubled(args, task, thread):
    args[0] = 2 * task


def runs(function):
    argument = function.ctypes.argtypes[0]._type_()
    function.ctypes(argument, 21, 0)
    return argument.value == 42


def test_a_second_process_compiles_nothing_and_writes_no_code_into_the_package():
    build()
    script = "from tokenloom_kernels.cpu.build import build; print({f.cache_hits for f in build().values()})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{1}"
    assert not list((PACKAGE / "cpu").rglob("*.nb[ic]"))


def test_a_change_moves_the_cache_of_the_modules_that_import_it_and_no_other(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "copy")

    def moved_by(name):
        before = cache_folder(copy / "cpu/sampler.py")
        (copy / name).write_text((copy / name).read_text() + "#")
        return cache_folder(copy / "cpu/sampler.py") != before

    assert all(map(moved_by, ["cpu/sampler.py", "cpu/selection.py", "cpu/unit.py", "layout.py"]))
    assert not moved_by("cpu/attention.py")


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc", "sha256"])
def test_a_cache_file_that_is_cut_short_is_compiled_again(tmp_path, pattern):
    load(doubled, tmp_path)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(file.read_bytes()[:-30])
    again = load(doubled, tmp_path)
    assert not again.cache_hits
    assert runs(again)
    assert load(doubled, tmp_path).cache_hits


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert runs(load(doubled, tmp_path / "file" / "cache"))
    (tmp_path / "sha256").symlink_to("/dev/full")
    assert runs(load(doubled, tmp_path))
