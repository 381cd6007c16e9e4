"""A run's folder: its settings, a log with a line a round, recovered triggers and the summary."""

import itertools
import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from fedsieve.core import storage
from fedsieve.simulation import metrics
from fedsieve.simulation.config import Scenario
from fedsieve.simulation.metrics import Record
from fedsieve.simulation.run import Run
from fedsieve.simulation.world import World


def simulate(scenario: Scenario, out: Path | None, on_round: Callable[[Record], None] = lambda _: None) -> Path:
    """Run a scenario under each of its defences, and return the folder with the results.

    With no `out`, that is the first free one of runs/1, runs/2 and so on.
    """
    if out is not None and out.exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty. Choose another --out, so that nothing is overwritten.")
    world = World(scenario)
    runs = [Run(world, name) for name in scenario.defenses]
    folder = out or next(path for number in itertools.count(1) if not (path := Path("runs", str(number))).exists())
    folder.mkdir(parents=True, exist_ok=out is not None)
    (folder / "config.json").write_text(scenario.model_dump_json(indent=2), encoding="utf-8")

    summaries = []
    with (folder / "rounds.jsonl").open("x", encoding="utf-8", buffering=1) as log:
        for run in runs:
            rounds = []
            for record in run.rounds():
                rounds.append(record)
                log.write(json.dumps(record) + "\n")
                on_round(record)
            summaries.append({"defense": run.name, **metrics.summarise(rounds, scenario.evaluation.last)})

    np.savez_compressed(folder / "triggers.npz", **_pictures(runs))  # type: ignore[arg-type]
    summary = {
        "format": 1,
        "runs": summaries,
        "classes": world.data.classes,
        "versions": {name: version(name) for name in ("fedsieve", "torch")},
    }
    storage.write_atomically(folder / "summary.json", json.dumps(summary, indent=2).encode())
    return folder


def _pictures(runs: list[Run]) -> dict[str, np.ndarray]:
    """Each trigger as its change to a mid-grey image in [0, 1], under "WHOSE/LABEL/UPDATES FLAGGED"."""
    data = runs[0].world.data
    grey = torch.full((1, *data.shape), 0.5, device=runs[0].world.device)
    triggers = runs[0].adversary.triggers if runs[0].adversary else []
    pictures = {f"true/{trigger.target}/0": (trigger.apply(grey) - grey)[0] for trigger in triggers}
    for run in runs:
        for label, (times, trigger) in sorted(run.recovered.items(), key=lambda item: -item[1][0])[:2]:
            pictures[f"{run.name}/{label}/{times}"] = trigger * data.moments[1][0]
    return {name: picture.cpu().numpy() for name, picture in pictures.items()}
