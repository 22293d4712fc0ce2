"""Tokenloom against its peers, on the same files and token ids."""

import contextlib
import statistics
import time
from itertools import groupby
from typing import NamedTuple

from benchmarks.cpu import peers
from benchmarks.cpu.costs import Workload, least_work
from benchmarks.cpu.rounds import SMALL, header, random_prompts, row

OURS = "Tokenloom"
WORKLOADS = {
    "decode": Workload(1, 16, 128),
    "prefill": Workload(1, 512, 1),
    "decode4000": Workload(1, 4000, 128, cached=True),
    "serve16": Workload(16, 64, 128),
}
USUAL = ["decode", "prefill", "serve16"]


class Figure(NamedTuple):
    weights: str
    workload: str
    # Each round's tokens a second, by system.
    rounds: dict[str, list[float]]

    @property
    def rates(self):
        return {system: statistics.median(rates) for system, rates in self.rounds.items()}

    @property
    def ratio(self):
        """Over the fastest peer: the median of each round's own ratio, so that drift cancels."""
        fastest = max((system for system in self.rounds if system != OURS), key=self.rates.get)
        return statistics.median(a / b for a, b in zip(self.rounds[OURS], self.rounds[fastest], strict=True))


def compare(files, commands, options, machine):
    """`commands` start the peers' servers, by name."""
    header("Weights", "Workload", OURS, *commands, "Over the fastest", "Bandwidth", "Arithmetic", "Rounds")
    figures = []
    for file in files:
        with peers.tokenloom(file, *options.flags) as ours:
            # A peer is at its best with as many slots as streams.
            for streams, group in groupby(options.workloads, lambda name: WORKLOADS[name].streams):
                names = list(group)
                context = max(1024, *(WORKLOADS[name].prompt + 256 for name in names))
                with contextlib.ExitStack() as scope:
                    systems = {OURS: ours}
                    for name, command in commands.items():
                        systems[name] = scope.enter_context(
                            peers.llama_server(command, file, streams, context)
                        )
                    for name in names:
                        figures.append(Figure(file.stem, name, _race(systems, WORKLOADS[name], options)))
                        _print(figures[-1], file, machine)
    return figures


def against_transformers(options):
    header("Workload", OURS, "transformers", "Ratio")
    with peers.tokenloom(SMALL, *options.flags) as ours, peers.transformers(SMALL) as theirs:
        for name in USUAL:
            figure = Figure(
                SMALL, name, _race({OURS: ours, "transformers": theirs}, WORKLOADS[name], options)
            )
            row(name, *(f"{rate:.0f}" for rate in figure.rates.values()), f"{figure.ratio:.2f}")


def _race(systems, workload, options):
    """The systems take turns, for `rounds` rounds, or as many as seem to fit in `seconds`."""

    def prompts(number):
        return random_prompts(workload.streams, workload.prompt, 0 if workload.cached else number)

    for run in systems.values():
        run(prompts(0) if workload.cached else random_prompts(1, 32, -1), 4, workload.cached)
    rates, start = {system: [] for system in systems}, time.monotonic()
    for number in range(options.rounds):
        for system, run in systems.items():
            rates[system].append(workload.counted / run(prompts(number), workload.output, workload.cached))
        if (time.monotonic() - start) * (number + 2) / (number + 1) > options.seconds:
            break
    return rates


def _print(figure, file, machine):
    workload = WORKLOADS[figure.workload]
    seconds = workload.counted / figure.rates[OURS]
    shares = (
        f"{work / seconds / limit:.0%}"
        for work, limit in zip(least_work(file, workload), machine, strict=True)
    )
    ratio = f"{figure.ratio:.2f}" if len(figure.rounds) > 1 else ""
    rates = (f"{rate:.{int(rate < 100)}f}" for rate in figure.rates.values())
    row(figure.weights, figure.workload, *rates, ratio, *shares, len(figure.rounds[OURS]))
