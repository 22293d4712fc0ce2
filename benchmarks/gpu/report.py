"""The report, in Markdown."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    work: str
    figure: str
    unit: str
    goal: float
    # Other figures to show beside it, by label.
    peers: dict[str, str] = field(default_factory=dict)
    at_most: bool = False


TARGETS = [
    Target(
        "Decode attention",
        "decode",
        "% of 3.35 TB/s",
        85,
        {"torch SDPA": "decode sdpa", "FlashInfer": "decode flashinfer", "our FP8 cache": "decode fp8"},
    ),
    Target(
        "Causal prefill attention",
        "prefill",
        "TFLOP/s",
        450,
        {
            "torch SDPA": "prefill sdpa",
            "FlashInfer": "prefill flashinfer",
            "our kernel alone": "prefill paged",
        },
    ),
    Target(
        "Top-p sampling",
        "sampling",
        "times torch's speed",
        5,
        {"our microseconds": "sampling time", "torch's microseconds": "sampling torch"},
    ),
    Target(
        "1B, one stream",
        "1b",
        "% of 3.35 TB/s",
        65,
        {"transformers": "1b transformers", "our tokens/s": "1b rate"},
    ),
    Target(
        "8B, 256 streams",
        "8b",
        "output tokens/s",
        16_500,
        {"transformers": "8b transformers", "vLLM": "8b vllm"},
    ),
    Target("8B in FP8, 256 streams", "8b fp8", "output tokens/s", 22_000),
    Target("8B, GPU busy", "8b busy", "%", 95),
    Target("Cost of `--reproducible`", "cost", "% more time", 25, {"its tokens/s": "8b reproducible"}, True),
]


def render(outcomes, rehearsal):
    figures = {name: value for outcome in outcomes for name, value in outcome.figures.items()}
    if {"8b", "8b reproducible"} <= figures.keys():
        figures["cost"] = 100 * (figures["8b"] / figures["8b reproducible"] - 1)

    def shown(name):
        if name not in figures:
            return "not measured"
        # Toy sizes on a CPU say nothing about a GPU.
        return "rehearsed" if rehearsal else f"{figures[name]:,.1f}"

    lines = [
        "# GPU check",
        "",
        f"On {figures.get('machine', 'an unknown machine')}. Targets are for an H100.",
    ]
    lines += ["", "| Work | Unit | Target | Measured | Verdict | Beside it |", "|---|---|---|---|---|---|"]
    for target in TARGETS:
        verdict = "none"
        if target.figure in figures and not rehearsal:
            value = figures[target.figure]
            verdict = (
                "met" if (value <= target.goal if target.at_most else value >= target.goal) else "MISSED"
            )
        goal = f"at {'most' if target.at_most else 'least'} {target.goal:,}"
        peers = "; ".join(f"{label}: {shown(name)}" for label, name in target.peers.items())
        lines.append(
            f"| {target.work} | {target.unit} | {goal} | {shown(target.figure)} | {verdict} | {peers} |"
        )

    lines += ["", "| Job | Outcome | Seconds |", "|---|---|---|"]
    for outcome in outcomes:
        status = ": ".join(filter(None, [outcome.status, outcome.figures.get("tests")]))
        lines.append(f"| {outcome.name} | {status} | {outcome.seconds:.0f} |")
    blocks = {f"{outcome.name}: {outcome.status}": outcome.log for outcome in outcomes if outcome.failed}
    blocks |= {name: text for name, text in figures.items() if name.startswith("Profile")}
    for title, text in blocks.items():
        lines += ["", f"## {title}", "", "```", text.rstrip(), "```"]
    return "\n".join(lines) + "\n"
