"""What a report tells of one scenario or one server, read from a run's folder, a suite's cells or an audit log."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedsieve.core import audit, pictures

Record = dict[str, Any]


@dataclass(frozen=True)
class Story:
    """The records behind one part of a report.

    Attributes:
        rounds: Each defence's records, a round at a time.
        summaries: Each defence's score card. A server has none, as it does not know the truth.
        pictures: Under "WHOSE/LABEL/UPDATES FLAGGED", as `Run.pictures` names them.
        logged: The triggers of other kinds under such names, as the audit log has them.
        described: The attacker's triggers of other kinds, in words.
        targets: The names that an audit log has for labels.
    """

    title: str
    rounds: dict[str, list[Record]]
    summaries: list[Record] = field(default_factory=list)
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    settings: Record = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    described: list[str] = field(default_factory=list)
    logged: dict[str, Record] = field(default_factory=dict)
    targets: dict[int, str] = field(default_factory=dict)

    @property
    def window(self) -> tuple[int, int] | None:
        """The first and the last round with a poisoned update."""
        records = next(iter(self.rounds.values()))
        attacked = [r["round"] for r in records if any(u.get("role") == "poisoned" for u in r["updates"])]
        return (attacked[0], attacked[-1]) if attacked else None

    def label(self, number: int) -> str:
        if number < 0:
            return "several labels"
        return self.classes[number] if number < len(self.classes) else self.targets.get(number, str(number))


def of_run(folder: Path, summary: Record) -> Story:
    for name in ("config.json", "rounds.jsonl", "triggers.npz"):
        if not (folder / name).is_file():
            raise ValueError(f"{folder} is not the folder of a finished run: it has no {name}.")
    rounds: dict[str, list[Record]] = {}
    with (folder / "rounds.jsonl").open("rb") as log:
        for record in map(json.loads, log):
            rounds.setdefault(record["defense"], []).append(record)
    settings = json.loads((folder / "config.json").read_bytes())
    with np.load(folder / "triggers.npz") as file:
        shown, described = dict(file), summary.get("triggers", [])
    return Story("", rounds, summary["runs"], shown, summary["classes"], settings, summary["versions"], described)


def of_cells(folder: Path, runs: Sequence[Record]) -> Story:
    """One scenario and seed of a suite."""
    cells = {run["defense"]: json.loads((folder / "cells" / f"{run['cell']}.json").read_bytes()) for run in runs}
    first = next(iter(cells.values()))
    options = {name: own for cell in cells.values() for name, own in cell["scenario"]["options"].items()}
    return Story(
        f"{runs[0]['scenario']}, seed {runs[0]['seed']}",
        {name: cell["rounds"] for name, cell in cells.items()},
        list(runs),
        {name: pictures.decode(own) for cell in cells.values() for name, own in cell.get("pictures", {}).items()},
        first.get("classes", []),
        first["scenario"] | {"defenses": list(cells), "options": options},
        first.get("versions", {}),
        first.get("triggers", []),
    )


def of_audit_log(path: Path) -> Story:
    rounds = audit.read(path)
    updates = [update for record in rounds for update in record["updates"]]
    shown = [u for u in updates if "trigger" in u and u["target_label"] is not None]
    latest = {update["target_label"]: update["trigger"] for update in shown}
    blamed = Counter(update["target_label"] for update in shown).most_common(4)
    found = {f"the server/{label}/{times}": latest[label] for label, times in blamed}
    return Story(
        "",
        {"the server": rounds},
        pictures={name: pictures.decode(trigger) for name, trigger in found.items() if "png" in trigger},
        logged={name: trigger for name, trigger in found.items() if "png" not in trigger},
        targets={update["target_label"]: update["target_name"] for update in updates if "target_name" in update},
    )
