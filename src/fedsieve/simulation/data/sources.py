"""Loading a data set, whatever its source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fedsieve.simulation import catalog
from fedsieve.simulation.config import Scenario
from fedsieve.simulation.data import arrays, series, sheets
from fedsieve.simulation.data.dataset import Dataset, resized


@contextmanager
def _using(source: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, *arrays.DAMAGE) as error:
        raise ValueError(f"Cannot use {source}: {str(error).rstrip('.')}.") from error


def of(scenario: Scenario, device: torch.device) -> Dataset:
    """A scenario's data set, of whatever kind."""
    settings, model = scenario.data, scenario.model
    with _using(settings.source):
        in_rows = settings.kind not in ("images", "series") and _has_rows(Path(settings.source))
        if not in_rows and settings.kind not in ("auto", "images", "series"):
            raise ValueError(f"data.kind = {settings.kind!r} needs a CSV or Parquet file with no column of images")
    if not in_rows and settings.kind != "series":
        return load(settings.source, device, settings.size)
    # These bring in PyArrow and the Hub's client, which take a while to import.
    from fedsieve.simulation.data import records
    from fedsieve.simulation.models import pretrained

    with _using(settings.source):
        if in_rows:
            data = records.dataset(settings, (lambda: pretrained.tokenizer(model.name)) if model.pretrained else None)
        else:
            data = series.dataset(settings)
    return replace(data, train=data.train.to(device), test=data.test.to(device))


def _has_rows(path: Path) -> bool:
    if path.is_file() and path.suffix.lower() == ".parquet":
        from fedsieve.simulation.data import parquet

        return not parquet.has_images(path)
    return path.is_file() and path.suffix.lower() in sheets.CSV_SUFFIXES


def load(source: str, device: torch.device, size: int | None = None) -> Dataset:
    """The images that a checked source stands for, at `size` pixels a side if that is given."""
    with _using(source):
        data = arrays.dataset(read(source, size))
    resize = size and data.shape[1:] != (size, size)
    train, test = (resized(part, size) if size and resize else part for part in (data.train, data.test))
    return Dataset(train.to(device), test.to(device), data.classes)


def read(source: str, size: int | None) -> arrays.Arrays:
    """A source's arrays, unchecked. Image files are decoded at `size`."""
    path = Path(__file__).with_name(f"{source}.npz") if source == catalog.EMBEDDED else Path(source)
    if path.is_file() and path.suffix.lower() != ".parquet":
        return arrays.read_npz(path)
    # These bring in PyArrow and the Hub's client, which take a while to import.
    from fedsieve.simulation.data import folders, hub, parquet, torchvision_folders

    if source in catalog.DATA_SETS:
        return hub.read(source)
    if files := parquet.files(path):
        return parquet.read(files, size)
    return torchvision_folders.read(path) or folders.read(path, size)
