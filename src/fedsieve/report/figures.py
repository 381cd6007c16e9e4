"""The figures of one scenario or server. Each function yields none where the records lack what it needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from fedsieve.report import drawing
from fedsieve.report.story import Story

_CURVES = {
    "accuracy": "Accuracy",
    "flipped_accuracy": "Accuracy on the flipped class",
    "asr": "Attack success rate",
    "first_asr": "The first backdoor's success",
    "first_asr_own_statistics": "The same, under its own running statistics",
}
_SCORES = ("trigger", "indicator", "transfer", "anomaly", "krum", "trust", "weight", "suspect_share")
_MOST_MARKERS = 50


def curves(story: Story) -> Iterator[Figure]:
    """Each measure by round, with the attack's rounds shaded."""
    for measure, title in _CURVES.items():
        lines = {
            name: [
                (r["round"], value) for r in records if (value := (r | r.get("studies", {})).get(measure)) is not None
            ]
            for name, records in story.rounds.items()
        }
        if not any(lines.values()):
            continue
        figure, axes = drawing.axes(title, xlabel="Round", ylim=(-0.02, 1.02))
        if window := story.window:
            axes.axvspan(window[0] - 0.5, window[1] + 0.5, color="#888888", alpha=0.15, linewidth=0, label="attack")
        for (name, points), look in zip(lines.items(), drawing.looks(), strict=False):
            every = 1 + len(points) // _MOST_MARKERS
            axes.plot(*zip(*points, strict=True), **look, markersize=3, markevery=every, label=drawing.short(name, 24))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        figure.legend(loc="outside right upper", fontsize=8 if len(lines) < 12 else 6)
        yield figure


def scores(story: Story) -> Iterator[Figure]:
    """For each defence, its main score by role, or by decision on a server, with the threshold."""
    for defense, records in story.rounds.items():
        updates = [update for record in records for update in record["updates"]]
        names = {name for update in updates for name in update["scores"]}
        if (name := next((name for name in _SCORES if name in names), None)) is None:
            continue
        scored = [update for update in updates if update["scores"].get(name) is not None]
        groups = defaultdict(list)
        for update in scored:
            groups[update.get("role", update["decision"])].append(update["scores"][name])
        edges = np.histogram_bin_edges([update["scores"][name] for update in scored], 40)
        figure, axes = drawing.axes(defense, xlabel=f"Score ({name})", ylabel="Updates", yscale="symlog")
        for group, values in sorted(groups.items()):
            usual = group in ("honest", "accepted")
            colour = drawing.COLOURS[1 if usual else 0 if group in ("poisoned", "rejected") else 2]
            axes.stairs(
                np.histogram(values, edges)[0],
                edges,
                color=colour,
                fill=usual,
                hatch=None if usual else "///",
                label=group,
            )
        if (threshold := scored[-1]["scores"].get("threshold")) is not None:
            axes.axvline(threshold, color=axes.xaxis.label.get_color(), linestyle="--", linewidth=1, label="threshold")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        figure.legend(loc="outside right upper", fontsize=8)
        yield figure


def phases(story: Story) -> Iterator[Figure]:
    """Seconds a round in each phase."""
    means: dict[str, Counter[str]] = {name: Counter() for name in story.rounds}
    for name, records in story.rounds.items():
        for record in records:
            means[name].update({phase: seconds / len(records) for phase, seconds in record["seconds"].items()})
    figure, axes = drawing.axes("Seconds a round", 7, 1.5 + 0.3 * len(means))
    start = np.zeros(len(means))
    for at, phase in enumerate(dict.fromkeys(phase for own in means.values() for phase in own)):
        widths = [own[phase] for own in means.values()]
        axes.barh(
            range(len(means)),
            widths,
            0.6,
            start,
            label=phase,
            color=drawing.COLOURS[(at + 6) % 7],
            hatch=("", "..", "//")[at % 3],
        )
        start = start + widths
    axes.set_yticks(range(len(means)), [drawing.short(name) for name in means])
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=8, fontsize=8, columnspacing=1)
    yield figure


def embeddings(story: Story) -> Iterator[Figure]:
    """The latest t-SNE panels of each defence that has any."""
    for records in story.rounds.values():
        for title, points in next((r["embedding"] for r in reversed(records) if "embedding" in r), {}).items():
            figure, axes = drawing.axes(f"t-SNE: {title}", xticks=[], yticks=[])
            table = np.array(points)
            for label, look in zip(np.unique(table[:, 2]).astype(int), drawing.looks(), strict=False):
                name = "triggered" if label < 0 else drawing.short(story.label(label), 16)
                x, y = table[table[:, 2] == label, :2].T
                axes.scatter(x, y, 10, look["color"], marker=look["marker"], label=name)
            figure.legend(loc="outside right upper", fontsize=8)
            yield figure
