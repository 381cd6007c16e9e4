"""Triggers of each kind as the page shows them: pictures, words, a table's columns, or a series' curves."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from fedsieve.report import drawing
from fedsieve.report.story import Record, Story

_MOST_COLUMNS, _MOST_CHANNELS = 8, 6
_MOST_REASONS = 2  # for each defence


def pictured(told: Story) -> list[dict[str, str]]:
    """Each trigger at full contrast, and on a test image where there is one. The attackers' come first."""
    example, shown = told.pictures.get("example/0/0"), []
    for name, change in sorted(told.pictures.items(), key=lambda item: not item[0].startswith("true/")):
        whose, label, _ = name.rsplit("/", 2)
        if whose in ("example", "poisoned"):
            continue
        applied = told.pictures.get(f"poisoned/{label}/0") if whose == "true" else None
        if applied is None and example is not None:
            applied = example + change
        shown.append(
            {
                "alone": drawing.png(0.5 + 0.5 * change / max(float(np.abs(change).max()), 1e-12)),
                "applied": "" if applied is None else drawing.png(applied),
                "caption": _caption(told, name),
            }
        )
    return shown


def others(told: Story) -> Iterator[dict[str, Any]]:
    """Those that are no pictures, each with a caption and its "text", "table" or "drawing"."""
    for words in told.described:
        yield {"text": words, "caption": "The attacker's"}
    # A simulation keeps no recovered trigger but a picture. Its reasons name the rest.
    for defense, records in told.rounds.items() if told.described else ():
        blaming = [
            u for r in records for u in r["updates"] if u["decision"] != "accepted" and u["target_label"] is not None
        ]
        reasons = {update["target_label"]: update["reason"] for update in blaming}
        for label, times in Counter(update["target_label"] for update in blaming).most_common(_MOST_REASONS):
            yield {"text": reasons[label], "caption": _caption(told, f"{defense}/{label}/{times}")}
    for name, trigger in told.logged.items():
        yield _logged(trigger) | {"caption": _caption(told, name)}


def _caption(told: Story, name: str) -> str:
    whose, label, times = name.rsplit("/", 2)
    source = "The attacker's" if whose == "true" else f"Recovered by {whose}; {times} flagged"
    return f"{source}. Target: {told.label(int(label))}"


def _logged(trigger: Record) -> dict[str, Any]:
    if "tokens" in trigger:
        return {"text": trigger.get("text") or f"Tokens {', '.join(map(str, trigger['tokens']))}"}
    change, names = np.array(trigger["values"], dtype=float), trigger.get("columns", [])
    if change.ndim == 2:
        return {"drawing": _curves(change, names)}
    rows = [[names[at] if names else str(at), f"{change[at]:+.4g}"] for at in _largest(abs(change), _MOST_COLUMNS)]
    return {"table": [["Column", "Change"], *rows]}


def _curves(change: np.ndarray, names: list[str]) -> Markup:
    # Time may come first. The channels are those that have names, or else the fewer.
    if len(change) != (len(names) or min(change.shape)):
        change = change.T
    figure, axes = drawing.axes("Change to the series", xlabel="Step")
    for at, look in zip(_largest(abs(change).max(axis=1), _MOST_CHANNELS), drawing.looks(), strict=False):
        name = drawing.short(names[at] if names else f"channel {at}", 24)
        axes.plot(change[at], color=look["color"], linestyle=look["linestyle"], label=name)
    if axes.lines:
        figure.legend(loc="outside right upper", fontsize=8)
    return drawing.inline(figure)


def _largest(sizes: np.ndarray, most: int) -> list[int]:
    return [int(at) for at in np.argsort(-sizes, kind="stable")[:most] if sizes[at] > 0]
