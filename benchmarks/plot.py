"""The README's plot."""

from pathlib import Path

from matplotlib.figure import Figure

PEER = "Tuned NVFlare"


def draw(path: Path, panels: dict[str, dict[str, float]]) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        colours = ["#a9afb7" if label == PEER else "#1b7f4c" for label in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [f"{value:,.{1 if value < 100 else 0}f}" for value in values.values()], padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.18 * max(values.values())), ylim=(len(values) - 0.4, -0.6))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
