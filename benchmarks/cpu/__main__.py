"""Tokenloom on this machine's CPU, each figure beside its peer's from the same run. Keep the machine idle."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.cpu import chart, engines, features, machine

# Each of these is a module of `benchmarks` that also runs by itself.
PROGRAMS = ["policy", "token_path", "host_step", "growth"]
SUITES = ["engines", *features.SUITES, *PROGRAMS]


def main():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--llama-bin", type=Path, help="a llama.cpp compiled for this host: its bin folder")
    parser.add_argument("--weights", nargs="+", choices=engines.WEIGHTS, default=list(engines.WEIGHTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the engines' figures to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    for program in ("llama-server", "llama-quantize") if options.llama_bin else ():
        if not shutil.which(options.llama_bin / program):
            parser.error(f"{options.llama_bin} has no {program}")

    for suite in options.suites or SUITES:
        print(f"\n## {suite}\n", flush=True)
        if suite in PROGRAMS:
            subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
        elif suite in features.SUITES:
            features.SUITES[suite](options.rounds)
        else:
            if not options.llama_bin:
                print("Without --llama-bin, transformers is the only peer.", file=sys.stderr)
            figures = engines.compare(options.weights, options.llama_bin, options.rounds, machine.measure())
            if options.chart:
                chart.draw(figures, options.chart)


main()
