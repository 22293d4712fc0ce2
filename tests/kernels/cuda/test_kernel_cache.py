import errno
import os
from types import SimpleNamespace

from tokenloom_kernels.cuda.gpu import NvidiaGpu


def test_a_kernel_is_compiled_in_memory_when_the_caches_disk_is_full(monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    compiled = []

    def compile():
        if os.environ["CUPY_CACHE_IN_MEMORY"] != "1":
            raise OSError(errno.ENOSPC, "No space left on device")
        compiled.append("k")

    cupy = SimpleNamespace(RawKernel=lambda *_, **__: SimpleNamespace(compile=compile))
    NvidiaGpu.compile(SimpleNamespace(_cupy=cupy), SimpleNamespace(name="k", shared_bytes=0), "")
    assert compiled == ["k"]
