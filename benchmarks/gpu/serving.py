"""Models of real shapes with random weights: through gRPC, and in the peers' own processes."""

import contextlib
import json
import statistics
import subprocess
import time

import torch

from benchmarks.gpu.rig import BYTES_PER_SECOND
from tests.support.host_cuda.executor import cuda_stack
from tokenloom_cli.bench.load import run_load
from tokenloom_cli.bench.prompts import random_prompts

CONTEXT_LENGTH = 1024
VARIANTS = {"reproducible": ["--reproducible"], "fp8": ["--quantize", "fp8", "--fast-products"]}


class Workload:
    """`rate` gives output tokens a second, from `run(prompts)`, which returns how long it took."""

    def __init__(self, rig, name):
        self.name = name
        self.folder = rig.shape({"1b": "llama-3.2-1b", "8b": "llama-3.1-8b"}[name])
        self.config = json.loads((self.folder / "config.json").read_text())
        real = (1, 16, 256) if name == "1b" else (256, 128, 128)
        self.streams, self.input_tokens, self.output_tokens = rig.size(real, (min(real[0], 3), 20, 3))

    def rate(self, run, waves):
        # Each call gets prompts of its own, so that nothing comes from a prefix cache.
        vocabulary = self.config["vocab_size"]
        run(random_prompts(self.streams, self.input_tokens, vocabulary, seed=1))
        prompts = random_prompts(self.streams * waves, self.input_tokens, vocabulary, seed=2)
        return len(prompts) * self.output_tokens / run(prompts)

    def figure(self, rate):
        return 100 * rate * self.weight_bytes() / BYTES_PER_SECOND if self.name == "1b" else rate

    def weight_bytes(self):
        """Of the matrices that one token reads."""
        config = self.config
        heads = 2 * (config["num_attention_heads"] + config["num_key_value_heads"])
        layer = heads * config["head_dim"] + 3 * config["intermediate_size"]
        return 2 * config["hidden_size"] * (config["num_hidden_layers"] * layer + config["vocab_size"])


@contextlib.contextmanager
def utilization(rig):
    """Fills a list with the percentage of time that a kernel was running, as the driver samples it."""
    command = ["sh", "-c", "echo 0; exec sleep 600"]
    if not rig.rehearsal:
        gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
        command = [
            "nvidia-smi",
            gpu,
            "--query-gpu=utilization.gpu",
            "--format=csv,noheader,nounits",
            "-lms",
            "100",
        ]
    samples = []
    try:
        sampler = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    except FileNotFoundError:
        yield samples
        return
    try:
        yield samples
    finally:
        sampler.terminate()
        samples += [int(line) for line in sampler.communicate()[0].split() if line.isdigit()]


def serve(rig, name, variant=None):
    work, busy = Workload(rig, name), []
    flags = ["--context-length", CONTEXT_LENGTH, *VARIANTS.get(variant, [])]
    with cuda_stack(work.folder, not rig.rehearsal, *flags, shared_flags=["--random-weights"]) as service:

        def run(prompts):
            with utilization(rig) as samples:
                report = run_load(service.address, prompts, work.output_tokens, concurrency=work.streams)
            assert report.output_tokens == len(prompts) * work.output_tokens, report
            # A sample looks back by up to a second, so the first ten may cover time before the load.
            busy[:] = samples[10:] or samples
            print(report)
            return report.seconds

        rate = work.rate(run, waves=4)
    key = f"{name} {variant}" if variant else name
    figures = {key: work.figure(rate), f"{key} rate": rate}
    return figures | ({f"{key} busy": statistics.mean(busy)} if busy else {})


def transformers_generate(rig, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    work = Workload(rig, name)
    with rig.device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(work.folder), dtype=torch.bfloat16
        )
    length = {"min_new_tokens": work.output_tokens, "max_new_tokens": work.output_tokens}

    def run(prompts):
        start, ids = time.perf_counter(), torch.tensor(prompts, device=rig.device)
        mask = torch.ones_like(ids)
        tokens = (
            model.eval().generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **length).cpu()
        )
        assert tokens.shape[1] == work.input_tokens + work.output_tokens
        return time.perf_counter() - start

    return {f"{name} transformers": work.figure(work.rate(run, waves=1))}


def vllm_generate(rig, name):
    import vllm

    work = Workload(rig, name)
    engine = vllm.LLM(
        str(work.folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=CONTEXT_LENGTH,
        max_num_seqs=work.streams,
    )
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=work.output_tokens, ignore_eos=True, detokenize=False
    )

    def run(prompts):
        start = time.perf_counter()
        engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        return time.perf_counter() - start

    return {f"{name} vllm": work.figure(work.rate(run, waves=4))}
