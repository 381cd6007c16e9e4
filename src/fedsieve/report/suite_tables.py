"""A suite's results as one table."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsieve.report import tables
from fedsieve.report.measures import FLIPPED, MEASURES, defense_seconds, measured, percent

Result = Mapping[str, Any]
_ALWAYS = ("accuracy", "asr", "tpr", "fpr", "target_rate")
_RATES = {
    **MEASURES,
    **FLIPPED,
    "tpr_on_arrival": "TPR on arrival",
    "fpr_on_arrival": "FPR on arrival",
    "target_rate": "Right target",
    "explained": "Explained",
    "own_accuracy": "Attackers' classes",
    "control_rate": "Control flagged",
    "sent_accuracy": "Broadcast's accuracy",
    "first_asr": "First ASR",
    "first_asr_own_statistics": "First ASR, own statistics",
    "accuracy_drop": "Accuracy pruned away",
    "asr_drop": "ASR pruned away",
}
_AMOUNTS = {
    "trigger_error": "Trigger L1 / HW",
    "variation_poisoned": "Lowest TV, attackers",
    "variation_honest": "Lowest TV, honest",
    "round_seconds": "Defence s a round",
}


def grouped(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """The runs of each scenario and defence, each with all its measures at the top level."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for run in results:
        pace = {"round_seconds": defense_seconds(run) / run["rounds"]} if "rounds" in run else {}
        groups[run["scenario"], run["defense"]].append({**run, **run.get("studies", {}), **pace})
    return groups


def mean(runs: Sequence[Result], measure: str) -> float | None:
    values = [run[measure] for run in runs if run.get(measure) is not None]
    return statistics.fmean(values) if values else None


def paired(runs: Sequence[Result], others: Sequence[Result], measure: str) -> list[float]:
    """The first runs' measure minus the others', for each seed at which both have it."""
    theirs = {run["seed"]: run[measure] for run in others if run.get(measure) is not None}
    return [
        run[measure] - theirs[run["seed"]] for run in runs if run.get(measure) is not None and run["seed"] in theirs
    ]


def table(results: Sequence[Result]) -> list[list[str]]:
    """A heading, and for each scenario and defence the mean and deviation over seeds, beside any published figure."""
    published = {name for run in results for name in run.get("published", {})}
    studied = dict.fromkeys(name for run in results for name in run.get("studies", {}))
    occasional = [name for name in (*FLIPPED, "explained") if measured(results, name)]
    wanted = {*_ALWAYS, *published, *studied, "round_seconds", *occasional}
    titles = {name: f"{title} %" for name, title in _RATES.items()} | _AMOUNTS
    titles |= {name: name for name in studied if name not in titles}
    columns = [name for name in titles if name in wanted and name != "round_seconds"]

    def with_paper(name: str, ours: str, theirs: str) -> list[str]:
        return [ours, theirs] if name in published else [ours]

    def row(first: list[str], cells: dict[str, tuple[str, str]], cost: str) -> list[str]:
        middle = [text for name in columns for text in with_paper(name, *cells[name])]
        return [*first, *middle, cost, *with_paper("round_seconds", *cells["round_seconds"])]

    rows = [row(["Scenario", "Defence", "Seeds"], {name: (title, "Paper") for name, title in titles.items()}, "Cost")]
    for (scenario, defense), runs in grouped(results).items():
        cost = statistics.fmean(defense_seconds(run) / run["seconds"]["train"] for run in runs)
        cells = {name: (_ours(runs, name), _amount(runs[0].get("published", {}).get(name), "g")) for name in titles}
        rows.append(row([scenario, defense, str(len(runs))], cells, f"{cost:.2f}"))
    return rows


def _ours(runs: Sequence[Result], name: str) -> str:
    return percent(*(run.get(name) for run in runs)) if name in _RATES else _amount(mean(runs, name), ".3g")


def _amount(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def write(out: Path, results: Sequence[Result], command: str) -> None:
    """Write summary.json with every run, and the table as results.md, results.csv and results.tex."""
    out.mkdir(parents=True, exist_ok=True)
    summary = {"format": 1, "runs": results, "command": command}
    (out / "summary.json").write_text(json.dumps(summary, indent=2), encoding="utf-8")
    tables.export(out / "results", table(results), names=2)
