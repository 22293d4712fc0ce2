"""Vector units other than this machine's."""

import os
import platform
import subprocess
import sys

import pytest
from llvmlite import binding, ir

from tokenloom_kernels.cpu import attention_tiles, linear
from tokenloom_kernels.cpu.emit import F32, I8, I16, I32, I64, VOID, Value, emitting
from tokenloom_kernels.cpu.float_tiles import Lookahead
from tokenloom_kernels.cpu.native import Rows
from tokenloom_kernels.cpu.panels import Layout, choose_layout
from tokenloom_kernels.cpu.unit import HOST, Unit
from tokenloom_kernels.interface import WeightFormat

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+sse2,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl"
UNITS = {
    "avx2": (X86, AVX2, ["vfmadd231ps", "vpmaddwd", "vpmaddubsw"]),
    "avx-vnni": (X86, AVX2 + ",+avxvnni", ["vpdpbusd"]),
    "avx512": (X86, AVX512, ["zmm31", "vpmaddubsw"]),
    "avx512-vnni": (X86, AVX512 + ",+avx512vnni", ["vpdpwssd", "vpdpbusd"]),
    "avx512-bf16": (X86, AVX512 + ",+avx512vnni,+avx512bf16", ["vdpbf16ps"]),
    "neon": (ARM, "+neon", ["fmla", "fcvtl"]),
    "neon-dotprod": (ARM, "+neon,+dotprod", ["sdot"]),
}
LAYOUTS = [
    *(
        choose_layout(WeightFormat[name])
        for name in ("F16", "Q8_0", "Q5_0", "Q4_K", "IQ4_NL", "MXFP4", "FP8_32")
    ),
    Layout(WeightFormat.BF16, 16),
]


def inner_loops(unit):
    """A module with a tile of each kind of format, and attention's loops."""
    module = ir.Module()
    kinds = [kind.as_pointer() for kind in (F32, I8, I16, I32, I64)]
    function = ir.Function(module, ir.FunctionType(VOID, kinds), "loops")
    floats, weights, halves, pages, words = map(Value, function.args)
    builder = ir.IRBuilder(function.append_basic_block())
    with emitting(builder, unit):
        numbers = [words[n] for n in range(9)]
        rows, tile = Rows(floats, words[9]), linear.Tile(*numbers[:7])
        job = linear.Product(rows, rows, weights, floats, *numbers[:4], pages, pages, pages, *numbers[5:])
        for layout in LAYOUTS:
            # Only a tall tile of floats needs every register.
            height = unit.float_tiling.rows if layout.format is WeightFormat.F16 else 1
            linear.emit_tile(job, tile, Lookahead(*numbers[:2]), layout, height)
        head = attention_tiles.KvHead(halves, *numbers[:3], pages, numbers[3])
        span = attention_tiles.Span(*numbers[4:8])
        attention_tiles.score(floats, rows, Value(I64(3)), head, span)
        attention_tiles.weigh(floats, floats + 512, numbers[0], span, *numbers[1:3])
        attention_tiles.add_values(rows, floats, Value(I64(3)), head, span)
        attention_tiles.merge(floats, rows, numbers[0], floats, numbers[1])
    builder.ret_void()
    return binding.parse_assembly(str(module))


@pytest.mark.parametrize("name", UNITS)
def test_the_inner_loops_compile_to_each_units_own_instructions(name):
    triple, features, instructions = UNITS[name]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    except RuntimeError:
        pytest.skip(f"this llvmlite was built without {triple}")
    module = inner_loops(Unit.parse(features))
    module.verify()
    passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    assembly = machine.emit_assembly(module)
    assert [each for each in instructions if each not in assembly] == []


DIGEST = """
import hashlib, torch
from tests.support.cpu_kernels import *
from tokenloom_kernels.interface import *

kernels, heads, results = cpu(), Heads(7, 1, 40, 0.2), []
for kind in WeightFormat:
    weight = packed(kernels, noise(150, 256), kind, noise(150))
    results += [kernels.linear(noise(rows, 256), weight) for rows in (*range(1, 10), 13, 100)]
cache = kernels.new_cache(1, 10, heads)[0].zero_()
batch = batch_of([Pass(list(range(10)), range(150))])
qkv = noise(150, 360) * torch.logspace(-9, 5, 360)
kernels.rotate_and_store(qkv, noise(150, 40), cache, batch, heads)
results += [cache.clone()]
qkv = kernels.norm(noise(150, 360), Norm(noise(360), None, 1e-5, True))
kernels.rotate_and_store(qkv, None, cache, batch, heads)
results += [kernels.attend(qkv, cache, batch, heads), kernels.activate(qkv, Activation.SILU, True)]
print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest())
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or not HOST.has("fma"), reason="needs x86 with FMA")
@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("features", ["+sse2,+avx,+fma", AVX2, AVX512])
def test_a_narrower_unit_gives_the_same_bits(features, capsys):
    if not Unit.parse(features).features <= HOST.features:
        pytest.skip("this processor can't run that unit's code")
    exec(DIGEST, {})
    narrow = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    assert (
        subprocess.check_output([sys.executable, "-c", DIGEST], env=narrow, text=True)
        == capsys.readouterr().out
    )
