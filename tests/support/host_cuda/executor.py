"""The `tokenloom` command, with the CUDA kernels run on the host."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from tests.support.processes import TOKENLOOM, Service


@contextlib.contextmanager
def cuda_stack(model, on_gpu, *executor_flags, shared_flags=()):
    """A frontend, ready, before an executor on the CUDA kernels."""
    program = TOKENLOOM if on_gpu else [sys.executable, "-m", __name__]
    flags = [*executor_flags, *shared_flags, *(["--device", "cuda"] if on_gpu else [])]
    root = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", ".")])
    }
    with (
        Service("executor", model, *flags, program=program, env=None if on_gpu else root) as executor,
        Service("frontend", model, "--executor", executor.address, *shared_flags) as frontend,
    ):
        executor.wait_ready()
        try:
            yield frontend.wait_ready()
        except Exception as error:
            error.add_note(f"The executor's log ends:\n{executor.log[-3000:]}")
            raise


if __name__ == "__main__":
    from tests.support.host_cuda import host_kernels
    from tokenloom_cli.main import main
    from tokenloom_executor import main as service
    from tokenloom_executor.assembly import load_runner

    def host_runner(settings):
        return load_runner(
            settings,
            host_kernels(
                reproducible=settings.reproducible,
                fp8_cache=settings.fp8_kv_cache,
                fast_products=settings.fast_products,
            ),
        )

    service.serve = functools.partial(service.serve, build_runner=host_runner)
    main()
