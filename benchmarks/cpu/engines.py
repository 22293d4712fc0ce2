"""Tokenloom against llama.cpp and transformers, on the same token ids."""

import contextlib
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gguf import GGMLQuantizationType
from tokenizers import Tokenizer

from benchmarks.cpu import peers
from benchmarks.cpu.rounds import LARGE, SMALL, header, medians, random_prompts, row
from tests.support.gguf_weights import as_type, write_gguf
from tokenloom_common.model_files import ModelFiles


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int


WORKLOADS = {
    "decode": Workload(1, 16, 128),
    "prefill": Workload(1, 512, 1),
    "serve16": Workload(16, 64, 128),
    "decode at 4,000": Workload(1, 4000, 128),
}
LONG = "decode at 4,000"
WEIGHTS = {
    "135M-16bit": (SMALL, "F16"),
    "135M-Q8_0": (SMALL, "Q8_0"),
    "135M-Q4_0": (SMALL, "Q4_0"),
    "360M-16bit": (LARGE, "F16"),
    "360M-Q8_0": (LARGE, "Q8_0"),
}


class Figure(NamedTuple):
    weights: str
    workload: str
    # In tokens a second, by system.
    rates: dict[str, float]


def compare(weights, llama_bin, rounds, machine):
    header(
        "Weights",
        "Workload",
        "Tokenloom",
        "llama.cpp",
        "Ratio",
        "transformers",
        "Ratio",
        "Share of the limit",
    )
    figures = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in weights:
            model, kind = WEIGHTS[name]
            if kind != "F16" and not llama_bin:
                continue
            file = llama_bin and make_gguf(model, kind, llama_bin, Path(scratch))
            ours = ModelFiles(model).require("model.safetensors") if kind == "F16" else file
            with peers.tokenloom(model if kind == "F16" else file) as tokenloom:
                for workload in WORKLOADS:
                    if workload == LONG and model != SMALL:
                        continue
                    with contextlib.ExitStack() as scope:
                        systems = {"Tokenloom": tokenloom}
                        if llama_bin:
                            room = (1, 8192) if workload == LONG else (16, 1024)
                            systems["llama.cpp"] = scope.enter_context(
                                peers.llama_server(llama_bin, file, *room)
                            )
                        if (model, kind) == (SMALL, "F16") and workload != LONG:
                            systems["transformers"] = scope.enter_context(peers.transformers(model))
                        figures.append(Figure(name, workload, _race(systems, workload, rounds)))
                    _print(figures[-1], _share(figures[-1], model, ours.stat().st_size, machine))
    return figures


def make_gguf(model, kind, llama_bin, scratch):
    folder = scratch / model.rpartition("/")[2]
    whole, quantized = folder / "F16.gguf", folder / f"{kind}.gguf"
    if not whole.exists():
        folder.mkdir()
        files = ModelFiles(model)
        for name in ("config.json", "model.safetensors", "tokenizer_config.json"):
            (folder / name).symlink_to(files.require(name))
        # Saved again, for the newer form of its merges.
        Tokenizer.from_file(str(files.require("tokenizer.json"))).save(str(folder / "tokenizer.json"))
        write_gguf(folder, whole, as_type(GGMLQuantizationType.F16), {"tokenizer.ggml.pre": "smollm"})
    if not quantized.exists():
        subprocess.run(
            [llama_bin / "llama-quantize", whole, quantized, kind], check=True, capture_output=True
        )
    return quantized


def _race(systems, name, rounds):
    workload = WORKLOADS[name]

    def rate(run, number):
        # Only the long prompt is reused, and its prefill is no part of the figure.
        prompts = random_prompts(workload.streams, workload.prompt, 0 if name == LONG else number)
        first, last = run(prompts, workload.output, name == LONG)
        if name == LONG:
            return (workload.output - 1) / (last - first)
        return workload.streams * (workload.prompt if workload.output == 1 else workload.output) / last

    for run in systems.values():
        run(random_prompts(2, 32, -1), 8, False)
    return dict(zip(systems, medians(rounds, *(partial(rate, run) for run in systems.values())), strict=True))


def _share(figure, model, file_bytes, machine):
    """One stream reads every weight and its KV for each token. Many rows are bound by their arithmetic."""
    config, workload = ModelFiles(model).read_json("config.json"), WORKLOADS[figure.workload]
    hidden, layers, rate = config["hidden_size"], config["num_hidden_layers"], figure.rates["Tokenloom"]
    kv_width = 2 * config["num_key_value_heads"] * hidden // config["num_attention_heads"]
    if figure.workload in ("decode", LONG):
        kv_bytes = 2 * layers * kv_width * (workload.prompt + workload.output // 2)
        return f"{rate * (file_bytes + kv_bytes) / machine.bytes_per_second:.0%} of bandwidth"
    rows = workload.prompt + workload.output - 1
    per_row = layers * hidden * (2 * hidden + kv_width + 3 * config["intermediate_size"] + rows)
    flops = 2 * (rows * per_row + workload.output * hidden * config["vocab_size"])
    counted = workload.prompt if workload.output == 1 else workload.output
    return f"{rate / counted * flops / machine.flops:.0%} of fp32"


def _print(figure, share):
    ours, cells = figure.rates["Tokenloom"], []
    for peer in ("llama.cpp", "transformers"):
        theirs = figure.rates.get(peer)
        cells += [f"{theirs:.0f}", f"{ours / theirs:.2f}"] if theirs else ["", ""]
    row(figure.weights, figure.workload, f"{ours:.0f}", *cells, share)
