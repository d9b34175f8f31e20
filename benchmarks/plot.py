"""The README's plot."""

from pathlib import Path

from matplotlib.figure import Figure

PEERS = {
    "streamers": "NVFlare's streamers",
    "plain": "Plain NVFlare",
    "tuned": "Tuned NVFlare",
    "float16": "NVFlare's float16",
}
OURS = {"raw": "This, exact", "mxfp4": "This, mxfp4", "disk": "This, mxfp4 on disk"}


def draw(path: Path, panels: dict[str, dict[str, float]]) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        colours = ["#1b7f4c" if variant in OURS else "#a9afb7" for variant in values]
        bars = axes.barh([{**PEERS, **OURS}[variant] for variant in values], list(values.values()), color=colours)
        axes.bar_label(bars, [f"{value:,.{1 if value < 100 else 0}f}" for value in values.values()], padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.18 * max(values.values())), ylim=(4.6, -0.6))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
