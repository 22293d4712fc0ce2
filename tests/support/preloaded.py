"""What the fork server of `forked.py` loads. Nothing here may start a thread."""

import tests.support.forked  # noqa: F401
import tokenloom_frontend.main  # noqa: F401
import tokenloom_kernels.cpu.build

tokenloom_kernels.cpu.build.build()
