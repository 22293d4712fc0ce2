import shutil
import subprocess
import sys
from pathlib import Path

import tokenloom_kernels
from tokenloom_kernels.cpu.build import build, cache_folder, caching

PACKAGE = Path(tokenloom_kernels.__file__).parent


def test_a_second_process_compiles_nothing_and_writes_no_code_into_the_package():
    build()
    script = "from tokenloom_kernels.cpu.build import build; print({f.cache_hits for f in build().values()})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{1}"
    assert not list((PACKAGE / "cpu").rglob("*.nb[ic]"))


def test_a_change_to_any_source_file_moves_the_cache(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "copy") / "cpu"
    folders = [cache_folder(copy)]
    assert folders[0] == cache_folder(PACKAGE / "cpu")
    for source in [*copy.glob("*.py"), copy.parent / "layout.py"]:
        source.write_text(source.read_text() + "#")
        folders.append(cache_folder(copy))
    assert len(set(folders)) == len(folders)


def test_a_cache_folder_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    with caching(tmp_path / "file" / "cache") as usable:
        assert not usable
