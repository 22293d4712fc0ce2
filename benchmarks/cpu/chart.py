"""The engines' figures as bars."""

from itertools import cycle

from matplotlib import pyplot

COLOURS = ["#8b949e", "#c9d1d9", "#57606a"]
TITLES = {
    "decode": "One stream",
    "prefill": "Prefill of 512 tokens",
    "decode4000": "One stream at 4,000 tokens",
    "serve16": "16 streams",
}


def draw(figures, path):
    workloads, systems = dict.fromkeys(figure.workload for figure in figures), list(figures[0].rates)
    canvas, (panels,) = pyplot.subplots(
        1, len(workloads), figsize=(10, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    height = 0.8 / len(systems)
    for panel, workload in zip(panels, workloads, strict=True):
        shown = [figure for figure in figures if figure.workload == workload]
        for n, (system, colour) in enumerate(zip(systems, cycle(["#1f6feb", *COLOURS]))):
            places = [place - 0.4 + (n + 0.5) * height for place in range(len(shown))]
            bars = panel.barh(
                places, [figure.rates[system] for figure in shown], height, color=colour, label=system
            )
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        panel.set_yticks(range(len(shown)), [figure.weights.replace("-", " ") for figure in shown])
        panel.set(title=TITLES[workload], xlabel="tokens a second", xmargin=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="lower right")
    canvas.savefig(path, dpi=110)
