"""The measures that every table shows, and how they are written."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

MEASURES = {"accuracy": "Accuracy", "asr": "ASR", "ba": "BA", "tpr": "TPR", "fpr": "FPR"}
FLIPPED = {"flipped_accuracy": "Flipped class"}


def percent(*values: float | None) -> str:
    """The mean of the defined values in per cent, and their deviation if there are several.

    >>> percent(0.5), percent(0.1, None, 0.3), percent(None)
    ('50.0', '20.0 ± 14.1', '–')
    """
    defined = [100 * value for value in values if value is not None]
    if not defined:
        return "–"
    spread = f" ± {statistics.stdev(defined):.1f}" if len(defined) > 1 else ""
    return f"{statistics.fmean(defined):.1f}{spread}"


def measured(runs: Sequence[Mapping[str, Any]], measure: str) -> bool:
    return any(run.get(measure) is not None for run in runs)


def defense_seconds(run: Mapping[str, Any]) -> float:
    """The server's time: all phases but the clients' training and the simulator's evaluation."""
    return sum(seconds for phase, seconds in run["seconds"].items() if phase not in ("train", "evaluate"))


def run_table(runs: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A heading, and a row for each defence."""
    measures = MEASURES | {name: title for name, title in FLIPPED.items() if measured(runs, name)}
    return [
        ["Defence", *(f"{title} %" for title in measures.values()), "Training s", "Defence s"],
        *(
            [
                run["defense"],
                *(percent(run[measure]) for measure in measures),
                f"{run['seconds']['train']:.1f}",
                f"{defense_seconds(run):.1f}",
            ]
            for run in runs
        ),
    ]
