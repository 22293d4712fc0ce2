"""The CPU time to parse a call with one long argument, in each kind of format.

python -m benchmarks.text.parsing
"""

import tempfile
import time
from pathlib import Path

import structlog

from tests.support import call_templates as ct
from tests.support import text_models as tm

LINE = 'the quick <fox> jumps over "the" lazy {dog}\n'
SIZES = (100_000, 1_000_000)


def microseconds_a_token(text, call, size):
    ids = tm.encode(text, ct.written(ct.template(call), [("save", {"text": LINE * (size // len(LINE))})]))
    task = tm.prepare(text, {"tools": ct.tools_of({"save": {"properties": {"text": {"type": "string"}}}})})
    began = time.thread_time()
    deltas = tm.stream(task, ids, every=64)
    seconds = time.thread_time() - began
    assert deltas[-1].finish_reason == tm.TOOL_CALLS
    return seconds / len(ids) * 1e6


def main():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    print(f"{'µs a token':16}", *(f"{size:>12,}" for size in SIZES))
    for call in ("json in tags", "tagged", "python", "bare keys"):
        with tempfile.TemporaryDirectory() as folder:
            text = ct.load(Path(folder), call)
        print(f"{call:16}", *(f"{microseconds_a_token(text, call, size):12.1f}" for size in SIZES))


if __name__ == "__main__":
    main()
