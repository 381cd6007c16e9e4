"""Running cells in parallel. A finished cell is a file, so a killed suite resumes where it stopped."""

import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

from fedsieve.core import pictures, storage
from fedsieve.simulation import metrics
from fedsieve.simulation.bench.suite import Cell
from fedsieve.simulation.config import Scenario
from fedsieve.simulation.metrics import Record
from fedsieve.simulation.run import Run
from fedsieve.simulation.world import World


def _path(out: Path, cell: Cell) -> Path:
    return out / "cells" / f"{cell.key}.json"


def result(out: Path, cell: Cell) -> Record | None:
    """A finished cell's summary."""
    path = _path(out, cell)
    if not path.exists():
        return None
    stored = json.loads(path.read_bytes())
    names = {"scenario": cell.name, "group": cell.group, "defense": cell.defense, "seed": cell.scenario.seed}
    summary = stored["summary"]
    if "fpr_on_arrival" not in summary:  # its rates leave out what was undone
        summary |= metrics.rates(stored["rounds"])
    return {**names, **summary, "cell": cell.key}


def unfinished(out: Path, cells: Sequence[Cell]) -> list[Cell]:
    """The cells still to run. Cells with the same settings run once."""
    return list({cell.key: cell for cell in cells if not _path(out, cell).exists()}.values())


def run(out: Path, cells: Sequence[Cell], workers: int) -> Iterator[tuple[Cell, str | None]]:
    """Yield each cell as it ends, with its error if it failed. The others go on."""
    if not cells:
        return
    pool = ProcessPoolExecutor(min(workers, len(cells)), multiprocessing.get_context("spawn"), _start_worker)
    try:
        futures = {pool.submit(_run_cell, out, cell): cell for cell in cells}
        for future in as_completed(futures):
            error = future.exception()
            yield futures[future], None if error is None else f"{type(error).__name__}: {error}"
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _start_worker() -> None:
    # One thread each: small batches scale badly, and results then do not depend on the number of workers.
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_cell(out: Path, cell: Cell) -> None:
    store(out, cell, play(cell.scenario))


def play(scenario: Scenario) -> Record:
    """Run a cell's scenario, and return what there is to keep of it."""
    run = Run(World(scenario), scenario.defenses[0])
    rounds = list(run.rounds())
    return {
        "summary": metrics.summarise(rounds, scenario.evaluation.last),
        "rounds": rounds,
        "classes": run.world.data.classes,
        "triggers": run.descriptions(),
        "pictures": {name: pictures.encode(picture.cpu().numpy()) for name, picture in run.pictures().items()},
        "versions": metrics.versions(),
    }


def store(out: Path, cell: Cell, played: Record) -> None:
    stored = {"format": 1, "scenario": cell.scenario.model_dump(), **played}
    storage.write_atomically(_path(out, cell), json.dumps(stored).encode())
