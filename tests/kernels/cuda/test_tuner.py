"""The tuner's rules, with a clock that each variant advances by a set amount."""

import json

import pytest
import torch

from tokenloom_kernels.comparison import Comparison, KernelMismatch
from tokenloom_kernels.cuda.tuner import Tuner, Variant, gpu_seconds
from tokenloom_kernels.reference import ReferenceKernels

RIGHT = torch.arange(1.0, 9.0)


class Bench:
    def __init__(self):
        self.now = self.timings = 0

    def timer(self, work):
        start, self.timings = self.now, self.timings + 1
        work()
        return self.now - start

    def variant(self, name, cost, result=RIGHT, same_bits=True):
        def run():
            self.now += cost
            if isinstance(result, Exception):
                raise result
            return result

        return Variant(
            name, run, lambda got: Comparison(ReferenceKernels()).expect(name, got, RIGHT), same_bits
        )

    def tune(self, *variants, reproducible=False, file=None, key="work"):
        return Tuner(reproducible, self.timer, file).tune(key, [self.variant(*each) for each in variants])


@pytest.fixture
def bench():
    return Bench()


def test_the_fastest_variant_is_chosen_for_its_key_alone(bench):
    tuner = Tuner(False, bench.timer)
    tuner.tune("work", [bench.variant("a", 9), bench.variant("b", 3), bench.variant("c", 5)])
    assert (tuner.chosen("work"), tuner.chosen("other")) == ("b", None)


def test_a_near_tie_goes_to_the_default(bench):
    assert bench.tune(("a", 100), ("b", 99)) == "a"


@pytest.mark.parametrize("fault", [RIGHT * 1.01, RIGHT * torch.nan, RuntimeError("no kernel for this GPU")])
def test_a_fast_variant_that_fails_is_named_and_passed_over(bench, fault, caplog):
    assert bench.tune(("a", 9), ("b", 1, fault), ("c", 5)) == "c"
    assert "work won't use the variant b" in caplog.text


def test_a_wrong_default_stops_the_start(bench):
    with pytest.raises(KernelMismatch, match="kernel a differs"):
        bench.tune(("a", 9, RIGHT + 1), ("b", 1))


def test_reproducible_takes_only_what_both_promises_and_gives_the_same_bits(bench):
    variants = ("a", 9), ("close", 1, RIGHT.nextafter(RIGHT + 1)), ("lucky", 2, RIGHT, False), ("same", 5)
    assert bench.tune(*variants) == "close"
    assert bench.tune(*variants, reproducible=True) == "same"


def test_the_next_start_times_nothing(bench, tmp_path):
    file = tmp_path / "new" / "choices.json"
    bench.tune(("a", 9), ("b", 1), file=file)
    bench.tune(("a", 1), ("b", 9), file=file, key="other")
    bench.timings = 0
    assert bench.tune(("a", 1), ("b", 9), file=file) == "b"
    assert bench.timings == 0
    assert json.loads(file.read_text()) == {"work": "b", "other": "a"}


def test_a_saved_choice_that_has_become_wrong_is_replaced(bench, tmp_path):
    file = tmp_path / "choices.json"
    bench.tune(("a", 9), ("b", 1), ("c", 5), file=file)
    assert bench.tune(("a", 9), ("b", 1, RIGHT + 1), ("c", 5), file=file) == "c"
    assert json.loads(file.read_text()) == {"work": "c"}


@pytest.mark.parametrize(
    "content", [b"", b'{"work": ', b"[1]", b"\xff", b'{"work": "gone"}', b'{"work": {}}']
)
def test_a_damaged_file_is_written_again(bench, tmp_path, content):
    file = tmp_path / "choices.json"
    file.write_bytes(content)
    assert bench.tune(("a", 9), ("b", 1), file=file) == "b"
    assert json.loads(file.read_text()) == {"work": "b"}


def test_a_folder_that_cannot_be_written_costs_only_a_warning(bench, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert bench.tune(("a", 9), ("b", 1), file=tmp_path / "file" / "choices.json") == "b"
    assert "can't be saved" in caplog.text


@pytest.mark.gpu
def test_the_gpus_clock_runs_the_work_and_gives_a_time():
    count = torch.zeros(1, device="cuda")
    assert gpu_seconds(lambda: count.add_(1)) > 0
    assert count.item() == 5
