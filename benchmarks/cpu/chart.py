"""The engines' figures as bars."""

from matplotlib import pyplot

COLOURS = {"Tokenloom": "#1f6feb", "llama.cpp": "#8b949e"}
TITLES = {"decode": "One stream", "prefill": "Prefill of 512 tokens", "serve16": "16 streams"}


def draw(figures, path):
    canvas, panels = pyplot.subplots(1, len(TITLES), figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        shown = [figure for figure in figures if figure.workload == workload]
        for offset, (system, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            rates = [figure.rates.get(system, 0) for figure in shown]
            bars = panel.barh(
                [place + offset for place in range(len(shown))], rates, 0.4, color=colour, label=system
            )
            panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        panel.set_yticks(range(len(shown)), [figure.weights.replace("-", " ") for figure in shown])
        panel.set(title=title, xlabel="tokens a second", xmargin=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="lower right")
    canvas.savefig(path, dpi=110)
