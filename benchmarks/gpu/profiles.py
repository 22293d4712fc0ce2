"""Where each benchmark's time goes, by kernel."""

from dataclasses import replace

from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.gpu.kernels import Attention, Sampling
from benchmarks.gpu.serving import CONTEXT_LENGTH, Workload
from tests.support.direct_model import context_for
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.assembly import load_checked
from tokenloom_kernels.layout import SAMPLE_RESULT
from tokenloom_kernels.synthetic import Draw, make_batch, make_settings, scattered_passes


def profiles(rig):
    return {
        "Profile of decode attention": _table(rig, Attention(rig, "decode").attend),
        "Profile of prefill attention": _table(rig, Attention(rig, "prefill").attend),
        "Profile of sampling": _table(rig, Sampling(rig).run),
        "Profile of a 1B decode step": _table(rig, _decode_step(rig, "1b", False)),
        "Profile of an 8B decode step": _table(rig, _decode_step(rig, "8b", False)),
        "Profile of a reproducible 8B decode step": _table(rig, _decode_step(rig, "8b", True)),
    }


def _decode_step(rig, name, reproducible):
    """One step from the middle of the serving workload, recorded as the executor records it."""
    work, kernels = Workload(rig, name), rig.kernels(reproducible)
    settings = ExecutorSettings(model=str(work.folder), random_weights=True, context_length=CONTEXT_LENGTH)
    model = load_checked(settings, kernels)
    passes, pages = scattered_passes([(work.input_tokens + work.output_tokens // 2, 1)] * work.streams)
    batch = replace(make_batch(passes, rig.device), decoding=True)
    context = context_for(model, batch, pages)
    for cache in context.caches.values():
        cache.keys_and_values.normal_()
    draws = [Draw({"temperature": 0})] * work.streams
    settings, lists = make_settings(draws, model.embedding.vocab_size, rig.device)
    results = lists.new_zeros(work.streams, SAMPLE_RESULT.itemsize // 4)

    def step():
        hidden = model.forward(model.embedding(batch.tokens), context)
        kernels.sample(model.embedding.logits(hidden), settings, lists, results)

    return lambda: kernels.replay(work.streams, "step", step)


def _table(rig, work):
    work()
    rig.finish()
    with profile() as profiler:
        work()
        rig.finish()
    kind = rig.size(DeviceType.CUDA, DeviceType.CPU)
    rows = [
        (rig.size(event.self_device_time_total, event.self_cpu_time_total), event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == kind
    ]
    lines = [
        f"{time:10.1f} us {count:5} x {name[:80]}" for time, count, name in sorted(rows, reverse=True)[:10]
    ]
    return "\n".join([*lines, f"{sum(row[0] for row in rows):10.1f} us in all kernels"])
