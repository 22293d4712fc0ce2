"""Counts the machine instructions in the CUDA kernels' hot loops, with NVRTC and nvdisasm. It needs no GPU.

python -m benchmarks.gpu.instructions --before COMMIT
"""

import argparse
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.host_cuda.nvrtc import cubin_file

ROOT = Path(__file__).parents[2]


def disassemble(architecture, text):
    (tool,) = (
        file.locate() for file in importlib.metadata.files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm"
    )
    return subprocess.check_output([tool, "--print-code", cubin_file(architecture, text)], text=True)


def hot_loop(listing):
    """The instructions of the shortest loop that holds every use of the tensor cores."""
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing, re.M):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"\bBRA\b.*`\((\.L\w+)\)", instruction)) and branch[1] in labels:
            loops.append(instructions[labels[branch[1]] :])

    def products(some):
        return sum("HMMA" in instruction for instruction in some)

    return min((loop for loop in loops if products(loop) == products(instructions) > 0), key=len)


def measure(tree, architecture):
    """Tables of a warp's instructions for each byte, by row and column."""
    command = [sys.executable, "-P", Path(__file__).with_name("hot_loops.py")]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(Path(tree, "kernels"))})
    tables = []
    for loops in json.loads(printed):
        tables.append({})
        for loop in loops:
            count = len(hot_loop(disassemble(architecture, loop["text"])))
            tables[-1].setdefault(loop["name"], {})[loop["column"]] = count / loop["warp_bytes"]
    return tables


def markdown(*versions):
    """One table, with each version's figure in every cell."""
    columns = list(next(iter(versions[0].values())))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    for name in versions[0]:
        lines.append(
            [name, *(" → ".join(f"{each[name][column]:.3f}" for each in versions) for column in columns)]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--before", metavar="COMMIT", help="also count at this commit")
    parser.add_argument("--architecture", default="sm_90", choices=["sm_80", "sm_90", "sm_100"])
    options, versions = parser.parse_args(), []
    if options.before:
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", options.before, "kernels"], stdout=subprocess.PIPE
        )
        if archive.returncode:
            parser.error(f"git can't find the kernels at {options.before!r}")
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
            versions.append(measure(tree, options.architecture))
    versions.append(measure(ROOT, options.architecture))
    print(f"Warp instructions for each byte, on {options.architecture}")
    for tables in zip(*versions, strict=True):
        print("\n" + markdown(*tables), end="")


if __name__ == "__main__":
    main()
