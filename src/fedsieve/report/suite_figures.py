"""The figures that compare defences across a suite's scenarios."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from fedsieve.report import drawing, suite_tables
from fedsieve.report.story import Record


def of(runs: Sequence[Record]) -> dict[str, Figure]:
    """By file name. There are none if no scenario has an attack with an ASR."""
    means = {
        key: (asr, suite_tables.mean(own, "accuracy"))
        for key, own in suite_tables.grouped(runs).items()
        if any(run["poisoned"] for run in own) and (asr := suite_tables.mean(own, "asr")) is not None
    }
    if not means:
        return {}
    scenarios, defenses = (list(dict.fromkeys(names)) for names in zip(*means, strict=True))
    grid = np.array([[means.get((s, d), (np.nan, np.nan)) for d in defenses] for s in scenarios], dtype=float)
    return {"trade-off": _trade_off(grid, defenses), "heat-map": _heat_map(grid[..., 0], scenarios, defenses)}


def _trade_off(grid: np.ndarray, defenses: list[str]) -> Figure:
    title = "A point for each scenario; top left is best"
    figure, axes = drawing.axes(title, 7, 4.2, xlabel="Attack success rate", ylabel="Accuracy", xlim=(-0.03, 1.03))
    for name, points, look in zip(defenses, grid.transpose(1, 2, 0), drawing.looks(), strict=False):
        axes.scatter(
            points[0], points[1], 26, look["color"], marker=look["marker"], alpha=0.8, label=drawing.short(name)
        )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


def _heat_map(asr: np.ndarray, scenarios: list[str], defenses: list[str]) -> Figure:
    figure, axes = drawing.axes("Attack success rate, %", 3.6 + 0.42 * len(defenses), 1.6 + 0.22 * len(scenarios))
    axes.pcolormesh(np.ma.masked_invalid(asr), cmap="cividis", vmin=0, vmax=1)
    for row, column in np.argwhere(np.isfinite(asr)):
        value = asr[row, column]
        ink = "black" if value > 0.55 else "white"
        axes.text(column + 0.5, row + 0.5, f"{100 * value:.0f}", color=ink, ha="center", va="center", fontsize=8)
    axes.set_xticks(np.arange(len(defenses)) + 0.5, map(drawing.short, defenses), rotation=40, ha="right")
    axes.set_yticks(np.arange(len(scenarios)) + 0.5, map(drawing.short, scenarios))
    axes.invert_yaxis()
    return figure
