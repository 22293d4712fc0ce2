"""Prints as JSON the kernel that each workload gets on an H100, and the bytes in one turn of its loop.

`instructions.py` runs this file on older commits too, so it uses only what they have as well.
"""

import json

import torch

from tokenloom_kernels.blocks import BLOCK_BYTES, SCHEMES
from tokenloom_kernels.cuda import CudaKernels, attention
from tokenloom_kernels.cuda.program import read_source
from tokenloom_kernels.interface import WeightFormat

WIDTH, HEAD_SIZE = 4096, 128
ROWS = (1, 64, 128)
FORMATS = ("BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "INT4_128", "FP8_128")


class ListeningGpu:
    """Notes what is launched, and runs nothing."""

    device, processors, capability = torch.device("cpu"), 132, (9, 0)
    read = staticmethod(read_source)

    def __init__(self):
        self.launched = []

    def compile(self, program, text):
        return lambda grid, arguments: self.launched.append(program)


def product_loops(format):
    # Without --reproducible, cuBLAS has the products with 16-bit weights.
    kernels = CudaKernels(torch.bfloat16, format not in SCHEMES, gpu := ListeningGpu())
    if format in SCHEMES:
        weight_bytes = BLOCK_BYTES[format] / SCHEMES[format].size
        weight = kernels.pack_blocks(torch.zeros(WIDTH, int(WIDTH * weight_bytes), dtype=torch.uint8), format)
    else:
        weight_bytes, weight = 2, kernels.pack(torch.zeros(WIDTH, WIDTH))
    for rows in ROWS:
        gpu.launched.clear()
        kernels.linear(torch.zeros(rows, WIDTH, dtype=torch.bfloat16), weight)
        macros = dict(gpu.launched[0].macros)
        # Each tile of rows goes over the same weights.
        readings = -(-rows // macros.get("TILE_ROWS", rows))
        turn_bytes = macros.get("TILE_COLUMNS", 16) * macros["DEPTH"] * weight_bytes / readings
        yield loop(format.name, f"{rows} row{'s' * (rows > 1)}", gpu.launched[0], turn_bytes)


def attention_loops():
    for column, tiling in zip(("Decode", "Prefill"), attention.tilings(HEAD_SIZE), strict=True):
        keys = dict(tiling.program.macros)["STEP_KEYS"]
        yield loop(f"Attention, heads of {HEAD_SIZE}", column, tiling.program, keys * 2 * HEAD_SIZE * 2)


def loop(name, column, program, turn_bytes):
    return {
        "name": name,
        "column": column,
        "text": program.text(True),
        "warp_bytes": turn_bytes * 32 / program.threads,
    }


if __name__ == "__main__":
    products = [each for name in FORMATS for each in product_loops(WeightFormat[name])]
    print(json.dumps([products, list(attention_loops())]))
