"""Running cells on an existing Ray cluster. Data and the user's modules travel with them, and results come back."""

import hashlib
import importlib.util
import io
import logging
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch

from fedsieve.core import storage
from fedsieve.simulation import cache, catalog, config, metrics
from fedsieve.simulation.bench import runner
from fedsieve.simulation.bench.suite import Cell
from fedsieve.simulation.data import sources

_RETRIES = 3
# A setting's path, and the name and the reference of the file that it should point to on the node.
Parcel = tuple[tuple[str, ...], str, Any]


def run(out: Path, cells: Sequence[Cell], address: str) -> Iterator[tuple[Cell, str | None]]:
    """Yield each cell as it ends, with its error if it failed. A cell on a lost node runs again on another."""
    if not cells:
        return
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        has_gpus, shipped = ray.cluster_resources().get("GPU", 0) > 0, _Shipped()
        waiting = {}
        for cell in cells:
            gpus = int(has_gpus and cell.scenario.device != "cpu")
            task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES)(_play)
            settings = cell.scenario.model_dump(mode="json")
            waiting[task.remote(settings, shipped.parcels(cell.scenario), metrics.versions()["fedsieve"])] = cell
        while waiting:
            (done,), _ = ray.wait(list(waiting))
            cell = waiting.pop(done)
            try:
                runner.store(out, cell, ray.get(done))
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                yield cell, f"{type(cause).__name__}: {cause}"
            else:
                yield cell, None
    finally:
        ray.shutdown()


class _Shipped:
    """Puts each file in the cluster's object store once."""

    def __init__(self) -> None:
        self._files: dict[object, tuple[str, Any]] = {}

    def parcels(self, scenario: config.Scenario) -> list[Parcel]:
        attack = scenario.attack
        wanted = {
            ("data", "source"): (scenario.data.source, scenario.data.size),
            ("data", "test"): (scenario.data.test, None),
            ("server", "ood"): (scenario.server.ood, None),
            ("attack", "images"): (attack and attack.images, None),
            ("attack", "second", "images"): (attack and attack.second and attack.second.images, None),
        }
        parcels: list[Parcel] = []
        for setting, (source, size) in wanted.items():
            if isinstance(source, str) and source not in (catalog.EMBEDDED, catalog.NOISE):
                if (source, size) not in self._files:
                    self._files[source, size] = _put(*_data(source, size))
                parcels.append((setting, *self._files[source, size]))
        for package in sorted(set(re.findall(r'"(\w+)[\w.]*:\w[\w.]*"', scenario.model_dump_json()))):
            if package not in self._files and (code := _code(package)):
                self._files[package] = _put(code, ".zip")
            if package in self._files:
                parcels.append(((), *self._files[package]))
        return parcels


def _put(content: bytes, suffix: str) -> tuple[str, Any]:
    return hashlib.sha256(content).hexdigest()[:32] + suffix, ray.put(content)


def _data(source: str, size: int | None) -> tuple[bytes, str]:
    if (path := Path(source)).is_file():
        return path.read_bytes(), path.suffix
    np.savez(content := io.BytesIO(), **sources.read(source, size))  # type: ignore[arg-type]
    return content.getvalue(), ".npz"


def _code(package: str) -> bytes | None:
    """A module or package of the working folder, as an archive to import from. Installed ones stay where they are."""
    files = [file for file in (Path(f"{package}.py"), *sorted(Path(package).rglob("*.py"))) if file.is_file()]
    if not files or importlib.util.find_spec(package) is None:
        return None
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path in sorted({*files, *(folder for file in files for folder in file.parents[:-1])}):
            archive.write(path)
    return content.getvalue()


def _play(settings: dict[str, Any], parcels: list[Parcel], version: str) -> metrics.Record:
    if (own := metrics.versions()["fedsieve"]) != version:
        raise ValueError(f"A node has fedsieve {own}, and this machine has {version}.")
    torch.set_num_threads(1)
    for setting, name, reference in parcels:
        if not (path := cache.folder("shipped") / name).exists():
            storage.write_atomically(path, ray.get([reference])[0])
        if setting:
            table = settings
            for key in setting[:-1]:
                table = table[key]
            table[setting[-1]] = str(path)
        elif str(path) not in sys.path:
            sys.path.insert(0, str(path))
    return runner.play(config.parse(config.Scenario, settings))
