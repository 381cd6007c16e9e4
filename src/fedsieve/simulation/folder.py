"""A run's folder: its settings, a log with a line a round, a checkpoint, final models, triggers and the summary."""

import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.torch

from fedsieve.core import storage
from fedsieve.simulation import metrics
from fedsieve.simulation.config import Scenario, Section
from fedsieve.simulation.metrics import Record
from fedsieve.simulation.run import Run
from fedsieve.simulation.world import World

_CONFIG, _LOG, _CHECKPOINT, _SUMMARY = "config.json", "rounds.jsonl", "checkpoint.state", "summary.json"


def free_folder() -> Path:
    """The first of runs/1, runs/2 and so on that does not exist."""
    return next(path for number in itertools.count(1) if not (path := Path("runs", str(number))).exists())


def simulate(scenario: Scenario, folder: Path, on_round: Callable[[Record], None] = lambda _: None) -> None:
    """Run a scenario under each of its defences. A folder with an unfinished run of it is resumed."""
    _check_owner(scenario, folder)
    world = World(scenario)
    runs = [Run(world, name) for name in scenario.defenses]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            _check_owner(scenario, folder)
            storage.write_atomically(folder / _CONFIG, scenario.model_dump_json(indent=2).encode())
            _finish(folder, runs[0], _play(folder, runs, on_round))
    except filelock.Timeout:
        raise ValueError(f"Another run is using {folder}. Choose another --out.") from None


def _check_owner(scenario: Scenario, folder: Path) -> None:
    if not folder.exists() or all(path.name.startswith(".") for path in folder.iterdir()):
        return
    same = (folder / _CONFIG).is_file() and _agrees(json.loads((folder / _CONFIG).read_bytes()), scenario)
    resumable = (folder / _CHECKPOINT).exists() or not (folder / _LOG).exists()
    if (folder / _SUMMARY).exists() or not (same and resumable):
        raise ValueError(
            f"{folder} is not empty, and holds no unfinished run with these settings. "
            "Choose another --out, so that nothing is overwritten."
        )


def _agrees(stored: Any, settings: Section) -> bool:
    """Whether these are the stored settings. One that an earlier release did not have must be at its default."""
    own = settings.model_dump(mode="json")
    if not isinstance(stored, dict) or not stored or stored.keys() - own.keys():
        return False
    return all(
        (_agrees(stored[name], value) if isinstance(value, Section) else stored[name] == own[name])
        if name in stored
        else not settings.is_set(name)
        for name, value in settings
    )


def _play(folder: Path, runs: list[Run], on_round: Callable[[Record], None]) -> dict[str, Any]:
    """Play what is left, and return the pictures of all runs."""
    checkpoint = folder / _CHECKPOINT
    if not checkpoint.exists():
        storage.save_tree(checkpoint, {"position": 0, "log": 0, "pictures": {}, "run": None})
    progress = storage.load_tree(checkpoint, runs[0].world.device)
    if progress["run"]:
        runs[progress["position"]].load_state_dict(progress["run"])
    with (folder / _LOG).open("a+b") as log:
        if log.tell() < progress["log"]:
            raise ValueError(f"{folder / _LOG} is shorter than when the run stopped, so it cannot be resumed.")
        log.truncate(progress["log"])  # a round that was logged but not saved is played again
        for position in range(progress["position"], len(runs)):
            run = runs[position]
            for record in run.rounds():
                progress["log"] += log.write(json.dumps(record).encode() + b"\n")
                log.flush()
                os.fsync(log.fileno())
                storage.save_tree(checkpoint, progress | {"position": position, "run": run.state_dict()})
                on_round(record)
            progress["pictures"] = run.pictures() | progress["pictures"]
            _save_model(folder, run)
    return progress["pictures"]


def _save_model(folder: Path, run: Run) -> None:
    # The copies share no memory, which safetensors would refuse.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in run.weights.items()}
    path = folder / f"model-{run.name.replace(':', '.')}.safetensors"
    storage.write_atomically(path, safetensors.torch.save(tensors))


def _finish(folder: Path, run: Run, pictures: dict[str, Any]) -> None:
    world = run.world
    records = [json.loads(line) for line in (folder / _LOG).read_bytes().splitlines()]
    summaries = [
        {"defense": name, **metrics.summarise(list(rounds), world.scenario.evaluation.last)}
        for name, rounds in itertools.groupby(records, lambda record: record["defense"])
    ]
    np.savez_compressed(folder / "triggers.npz", **{name: tensor.cpu().numpy() for name, tensor in pictures.items()})
    summary = {"format": 1, "runs": summaries, "classes": world.data.classes, "versions": metrics.versions()}
    summary["triggers"] = run.descriptions()
    storage.write_atomically(folder / _SUMMARY, json.dumps(summary, indent=2).encode())
    (folder / _CHECKPOINT).unlink()
