"""Quantizes a tiny model's safetensors in each method's own layout.

Each writer takes a matrix, and gives its tensors by suffix and the floats that they stand for. Those floats
come from the method's own library where it is installed: compressed-tensors, and transformers for FP8. AWQ's
and GPTQ's libraries aren't, so their packing is written out here, a number at a time.
"""

import json
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize


def compressed(format, dtype=torch.bfloat16, **weights):
    args = QuantizationArgs(**weights)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=args),
        BaseCompressor.get_value_from_registry(format),
    )

    def write(matrix):
        outputs, inputs = matrix.shape
        rows, columns = args.block_structure or (
            outputs if args.strategy == "tensor" else 1,
            args.group_size or inputs,
        )
        blocks = matrix.view(outputs // rows, rows, inputs // columns, columns)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        scale = scale.to(dtype).view(1) if args.strategy == "tensor" else scale.to(dtype)
        state = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero.view(scale.shape)}
        stored = compressor.compress(state, scheme)
        exact = (
            stored | {"weight_scale": stored["weight_scale"].float()}
            if args.type == "int" or args.num_bits == 8
            else stored
        )
        return stored, compressor.decompress(exact, scheme)["weight"].float()

    groups = {"group_0": {"targets": ["Linear"], "weights": args.model_dump(mode="json")}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, write


def fp8_blocks(rows, columns):
    def write(matrix):
        blocks = matrix.view(len(matrix) // rows, rows, -1, columns)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes, scales = (blocks / scales).to(torch.float8_e4m3fn).view(matrix.shape), scales[:, 0, :, 0]
        floats = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, floats

    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}, write


def _round(matrix, bits, groups):
    """Codes [inputs, outputs], and scales and zeros [groups, outputs]."""
    members = [matrix.T[groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([extreme(each, 0) for each in members]) for extreme in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1).long()
    codes = ((matrix.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, ((codes - zeros[groups]) * scales.float()[groups]).T


def _words(numbers, bits, order):
    """Packs columns: a word's nth field, from the lowest, holds the column `order[n]` of its run."""
    return sum(numbers[:, column :: len(order)] << n * bits for n, column in enumerate(order)).int()


def awq(group_size):
    def write(matrix):
        codes, scales, zeros, floats = _round(matrix, 4, torch.arange(matrix.shape[1]) // group_size)
        qweight, qzeros = (_words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, floats

    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}, write


def gptq(bits, group_size, format="gptq", desc_act=False):
    def write(matrix):
        inputs, order = matrix.shape[1], range(32 // bits)
        groups = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
        if desc_act:
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        codes, scales, zeros, floats = _round(matrix, bits, groups)
        tensors = {"qweight": _words(codes.T, bits, order).T, "scales": scales, "g_idx": groups.int()}
        # AutoGPTQ gives every layer a bias.
        extra = {
            "qzeros": _words(zeros - int(format == "gptq"), bits, order),
            "bias": torch.zeros(len(matrix)).half(),
        }
        return tensors | extra, floats

    settings = {"bits": bits, "group_size": group_size, "checkpoint_format": format, "desc_act": desc_act}
    return {"quant_method": "gptq", **settings}, write


def write_quantized(source, folder, method):
    """Returns the quantized model's folder, and that of its twin in floats."""
    (settings, write), tensors, floats = method, {}, load_file(source / "model.safetensors")
    for name, tensor in floats.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor
            continue
        pieces, floats[name] = write(tensor)
        tensors = {name.removesuffix("weight") + suffix: each for suffix, each in pieces.items()} | tensors
    quantized, twin = (shutil.copytree(source, folder / name) for name in ("quantized", "twin"))
    for target, contents in ((quantized, tensors), (twin, floats)):
        save_file(
            {name: each.contiguous() for name, each in contents.items()},
            target / "model.safetensors",
            {"format": "pt"},
        )
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (quantized / "config.json").write_text(json.dumps(config))
    return quantized, twin
