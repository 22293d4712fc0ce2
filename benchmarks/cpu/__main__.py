"""Tokenloom on this machine's CPU, each figure beside its peers' from the same run. Keep the machine idle."""

import argparse
import math
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.cpu import chart, engines, features, files, machine, tiers

# Each of these is a module of `benchmarks` that also runs by itself.
PROGRAMS = [
    "policy",
    "fairness",
    "token_path",
    "transport_floor",
    "http_door",
    "host_step",
    "growth",
    "embedding",
    "images",
]
BY_ROUNDS = features.SUITES | tiers.SUITES
SUITES = ["engines", "footprint", "transformers", *BY_ROUNDS, *PROGRAMS]
FOLDER = Path("build/bench")


def peer(text):
    name, _, command = text.partition("=")
    words = shlex.split(command)
    if not words or not shutil.which(words[0]):
        raise argparse.ArgumentTypeError(f"{text!r} isn't a name, '=' and a program with any flags")
    return name, words


def parse():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    add("--rounds", type=int, default=3)
    add(
        "--files",
        nargs="+",
        type=Path,
        help=f"GGUFs for engines and footprint; default: four, made in {FOLDER}",
    )
    add = parser.add_argument_group("for the suite `engines`").add_argument
    add(
        "--peer",
        type=peer,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="a llama-server compiled for this host, with any flags of its own; give one for each peer",
    )
    add("--workloads", nargs="+", choices=engines.WORKLOADS, default=engines.USUAL)
    add("--seconds", type=float, default=math.inf, help="for a figure: fewer rounds are run to keep to it")
    add("--flags", type=shlex.split, default=[], help="for Tokenloom, as in --flags='--threads 4'")
    add("--chart", type=Path, help="draw the figures to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    if missing := [file for file in options.files or () if not file.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    if len(dict(options.peer)) < len(options.peer) or engines.OURS in dict(options.peer):
        parser.error("each peer needs a name of its own")
    return options


def main():
    options = parse()
    for suite in options.suites or SUITES:
        print(f"\n## {suite}\n", flush=True)
        if suite in PROGRAMS:
            subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
        elif suite in BY_ROUNDS:
            BY_ROUNDS[suite](options.rounds)
        elif suite == "transformers":
            engines.against_transformers(options)
        elif suite == "footprint":
            features.footprint(options.files or files.standard_files(FOLDER))
        else:
            paths = options.files or files.standard_files(FOLDER)
            figures = engines.compare(paths, dict(options.peer), options, machine.measure())
            if options.chart:
                chart.draw(figures, options.chart)


main()
