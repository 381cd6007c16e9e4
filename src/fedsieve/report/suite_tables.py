"""A suite's results as tables."""

import csv
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsieve.report.measures import MEASURES, defense_seconds, percent

Result = Mapping[str, Any]
_COLUMNS = {**{key: title for key, title in MEASURES.items() if key != "ba"}, "target_rate": "Right target"}


def table(results: Sequence[Result]) -> list[list[str]]:
    """A heading, and for each scenario and defence the mean and deviation over seeds."""
    groups = defaultdict(list)
    for result in results:
        groups[result["scenario"], result["defense"]].append(result)
    rows = [["Scenario", "Defence", "Seeds", *(f"{title} %" for title in _COLUMNS.values()), "Cost"]]
    for (scenario, defense), runs in groups.items():
        cost = statistics.fmean(defense_seconds(run) / run["seconds"]["train"] for run in runs)
        measures = [percent(*(run[key] for run in runs)) for key in _COLUMNS]
        rows.append([scenario, defense, str(len(runs)), *measures, f"{cost:.2f}"])
    return rows


def write(out: Path, results: Sequence[Result]) -> None:
    """Write summary.json with every run, and the table as results.md and results.csv."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "summary.json").write_text(json.dumps({"format": 1, "runs": results}, indent=2), encoding="utf-8")
    heading, *rows = table(results)
    lines = ["| " + " | ".join(map(_as_markdown, row)) + " |" for row in (heading, ["---"] * len(heading), *rows)]
    (out / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    with (out / "results.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([map(_as_spreadsheet_text, row) for row in (heading, *rows)])


def _as_markdown(text: str) -> str:
    return "".join(f"\\{c}" if c in "\\|<>[]*_`&" else c for c in " ".join(text.split()))


def _as_spreadsheet_text(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
