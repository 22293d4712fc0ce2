"""What the executor's own runner launches for a step, on the host build."""

from array import array
from collections import Counter

import pytest
import torch

from tests.support.direct_model import DirectModel
from tests.support.families import write_family
from tests.support.host_cuda import HostGpu
from tokenloom_executor.cache.manager import BlockTables
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.running.sizing import draws_within, limits_for
from tokenloom_executor.running.staging import BatchStaging
from tokenloom_executor.running.warm_up import record_graphs, run_dummy_step
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.interface import LongPass


class CountingGpu(HostGpu):
    """Keeps the names of each graph's kernels and of torch's operations in it."""

    def __init__(self):
        super().__init__()
        self.graphs = []

    def run_and_record(self, work):
        replay = super().run_and_record(work)
        self.graphs.append(Counter(replay.__self__.names))
        return replay


def runner_on(gpu, folder, rows):
    model = DirectModel(folder, CudaKernels(torch.bfloat16, False, gpu)).model
    return ModelRunner(model, limits_for(model, 4, rows))


@pytest.mark.parametrize("streams", [1, 40])
def test_the_launches_of_one_decode_step(tiny_model, streams):
    runner = runner_on(gpu := CountingGpu(), tiny_model, 64)
    run_dummy_step(runner, streams)
    layers, (forward, draw) = len(runner.model.attention_layers), gpu.graphs
    layer = {"rotate_and_store": 1, "attention": 1, "attention_merge": 1}
    layer |= {"linear_few": 2, "mm": 2} if streams == 1 else {"norm_rows": 2, "mm": 4, "activate": 1}
    once = {"embed": 1, "attention_plan": 1, "norm_rows": 1, "copy_rows": 1}
    assert forward == Counter({name: count * layers for name, count in layer.items()}) + Counter(once)
    assert draw == {"copy_rows": 1, "mm": 1, "sample_survey": 1, "sample": 1}


def test_no_step_is_recorded_after_the_start(tmp_path):
    runner = runner_on(gpu := CountingGpu(), write_family(tmp_path, "lfm2"), 11)
    record_graphs(runner)
    at_start = len(gpu.graphs)
    for rows, pass_rows in [(1, 1), (3, 1), (3, 3), (7, 4), (10, 1), (11, 11)]:
        run_dummy_step(runner, rows, pass_rows)
    assert len(gpu.graphs) == at_start


def test_a_batch_names_its_long_passes_unless_they_have_masks(tiny_model):
    limits = runner_on(HostGpu(), tiny_model, 8192).limits
    step, tables = Step(limits, 8192), BlockTables([[0] * 200])
    states = [
        step.add_pass([0] * rows, slot, tables, 0) for rows, slot in [(1, 7), (2100, 5), (2047, 0), (2048, 0)]
    ]
    step.set_mask(states[-1] + 2047, array("i", [1, 1, 2046]))
    (batch,), _ = BatchStaging(8192, limits, torch.device("cpu")).stage(step.plan, 6196, None, None)
    assert batch.long_passes == [LongPass(1, 5, 2100)] and not batch.decoding


@pytest.mark.parametrize(
    ("gibibytes", "vocabulary", "draws"), [(79, 128_256, 1024), (79, 262_144, 512), (8, 262_144, 256)]
)
def test_a_gpu_with_room_for_the_logits_decodes_more_streams(gibibytes, vocabulary, draws):
    assert draws_within(gibibytes << 30, vocabulary) == draws
