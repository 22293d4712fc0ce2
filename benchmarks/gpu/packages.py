"""What the jobs need installed. It imports nothing itself, since any of it may be missing."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

KERNELS = frozenset(["torch", "numpy", "cupy-cuda13x"])
KERNEL_TESTS = KERNELS | {"pytest"}
SERVICES = KERNELS | {re.match(r"[\w-]+", each)[0] for each in PROJECT["project"]["dependencies"]}
ALL_TESTS = SERVICES | {"pytest", "hypothesis", "scipy", "transformers", "peft"}

# Where a module's name isn't its package's.
_MODULES = {
    "cupy-cuda13x": "cupy",
    "grpcio": "grpc",
    "grpcio-health-checking": "grpc_health",
    "grpcio-reflection": "grpc_reflection",
    "grpcio-status": "grpc_status",
    "opentelemetry-exporter-otlp-proto-grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "opentelemetry-exporter-otlp-proto-http": "opentelemetry.exporter.otlp.proto.http",
    "opentelemetry-sdk": "opentelemetry.sdk",
    "pillow": "PIL",
    "protobuf": "google.protobuf",
}
_TRY_EACH = """
import importlib, sys
for module in sys.argv[1:]:
    try:
        importlib.import_module(module)
    except Exception:
        print("lacking", module)
"""


def lacking(packages):
    """Those that can't be imported, because they are absent or broken."""
    modules = {_MODULES.get(name, name.replace("-", "_")): name for name in packages}
    printed = subprocess.check_output([sys.executable, "-c", _TRY_EACH, *modules], text=True)
    return {modules[module] for module in re.findall(r"^lacking (\S+)$", printed, re.M)}
