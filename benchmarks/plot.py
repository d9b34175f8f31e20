"""The plots of the README and the docs."""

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


def draw_loss(path: Path, jobs: dict[str, dict[str, tuple[float, float]]]) -> None:
    """Each job has, for each variant, its share of the bytes and the per cent of the gain that it lost."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for job, points in jobs.items():
        compact = sorted((100 * share, lost) for variant, (share, lost) in points.items() if variant != "mxfp4")
        (line,) = axes.plot(*zip(*compact, strict=True), "o-", label=f"{job}, compact")
        share, lost = points["mxfp4"]
        axes.plot(100 * share, lost, "s", color=line.get_color(), fillstyle="none", label=f"{job}, mxfp4")
    ticks = [1, 2, 3, 5, 10, 25]
    axes.set(xscale="log", xlabel="Bytes, as a share of raw's", ylabel="Lost of raw's gain in held-out loss, %")
    axes.set_xticks(ticks, [f"{tick}%" for tick in ticks])
    axes.axhline(0, color="#a9afb7", linewidth=0.8, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    if jobs:
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
