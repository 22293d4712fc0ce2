"""Compares the ids of llama.cpp's vocabulary files with those that it expects.

python -m benchmarks.text.vocabularies FOLDER
"""

import sys
from pathlib import Path

import structlog

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.text.loading import load_text

SEPARATOR = "\n__ggml_vocab_test__\n"


def check(path):
    try:
        text = load_text(FrontendSettings(model=str(path)))
    except StartupError as error:
        return False, str(error).rpartition(": ")[2]
    if not Path(f"{path}.inp").exists():
        return True, "loads, and has no expected ids"
    sources = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    bos = text.encode(inference_pb2.Prompt(text=""), "prompt").ids
    ids = [text.encode(inference_pb2.Prompt(text=source), "prompt").ids[len(bos) :] for source in sources]
    wrong = [source for source, ours, theirs in zip(sources, ids, expected, strict=True) if ours != theirs]
    return (
        not wrong,
        f"{len(sources) - len(wrong)} of {len(sources)} texts {repr(wrong[0])[:80] if wrong else ''}",
    )


def main():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    paths, passed = sorted(Path(sys.argv[1]).glob("ggml-vocab-*.gguf")), 0
    for path in paths:
        is_right, note = check(path)
        passed += is_right
        print(f"{path.stem:32} {'ok' if is_right else 'no':3} {note}")
    print(f"{passed} of {len(paths)}")


if __name__ == "__main__":
    main()
