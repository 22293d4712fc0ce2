"""Reports as a table, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from tokenloom_cli.bench.report import Percentiles, Report
from tokenloom_cli.tables import print_table

# By concurrency or rate.
Reports = Mapping[float, Report]


def print_reports(kind: str, reports: Reports) -> None:
    header = [kind, "done", "failed", "req/s", "in tok/s", "out tok/s", "cached"]
    print_table(
        [*header, "TTFT ms p50 / p99", "gap ms p50 / p99"],
        (
            [
                f"{level:g}",
                report.completed,
                sum(report.failures.values()),
                f"{report.requests_per_second:.2f}",
                f"{report.prompt_tokens_per_second:.0f}",
                f"{report.output_tokens_per_second:.1f}",
                f"{report.cached_tokens / max(report.prompt_tokens, 1):.0%}",
                _pair(report.ttft_ms),
                _pair(report.gap_ms),
            ]
            for level, report in reports.items()
        ),
    )


def as_json(kind: str, reports: Reports) -> str:
    rows = []
    for level, report in reports.items():
        figures = dataclasses.asdict(dataclasses.replace(report, traces=()))
        del figures["traces"]
        rows.append({kind: level, **figures})
    return json.dumps(rows, indent=2)


def plot(kind: str, reports: Reports, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Latency against throughput. Labels give the {kind}.")
    panels = {"ttft_ms": "time to first token (ms)", "gap_ms": "gap between tokens (ms)"}
    for axes, (name, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        points = [
            (level, report.output_tokens_per_second, latency)
            for level, report in sorted(reports.items())
            if (latency := getattr(report, name))
        ]
        for rank in "p50", "p99":
            axes.plot([p[1] for p in points], [getattr(p[2], rank) for p in points], "o-", label=rank)
        for level, speed, latency in points:
            axes.annotate(f"{level:g}", (speed, latency.p99), xytext=(-4, 6), textcoords="offset points")
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.set(xlabel="output tokens a second", ylabel=title, xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def _pair(latency: Percentiles | None) -> str:
    return f"{latency.p50:.1f} / {latency.p99:.1f}" if latency else "-"
