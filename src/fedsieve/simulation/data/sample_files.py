"""The samples that a real server holds in one file: arrays, a table or texts."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve import checkpoints
from fedsieve.core.inputs import Samples
from fedsieve.core.names import unknown
from fedsieve.simulation.data import sheets
from fedsieve.simulation.data.notes import Tell

_MOST_SAMPLES = 1000
_LABELS = ("label", "labels", "y")
_LIMITS = checkpoints.Limits(values=1 << 28, tensors=100)


@dataclass(frozen=True)
class Held:
    """What a `Defense` is given. The labels are still as they were written."""

    samples: Samples
    labels: np.ndarray | None
    columns: Sequence[str] | None = None

    def numbered_labels(self, classes: Sequence[str] | None) -> Tensor | None:
        if self.labels is None or self.labels.dtype != object:
            return None if self.labels is None else torch.tensor(self.labels)
        if not classes:
            raise ValueError("The labels are words: give their order with --class-names.")
        if strange := [label for label in self.labels if label not in classes]:
            raise ValueError(f"The labels hold an {unknown('class', strange[0], classes)}")
        return torch.tensor([classes.index(label) for label in self.labels])


def load_tokenizer(name: str) -> Any:
    """From `module:function`, or by the name or folder of a pretrained model."""
    if ":" not in name or Path(name).exists():
        from fedsieve.simulation.models import pretrained

        return pretrained.tokenizer(name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the tokenizer {name}: {error}.") from error
    return found if hasattr(found, "decode") and not isinstance(found, type) else found()


@dataclass(frozen=True)
class SampleFile:
    """How a file becomes the model's input. Numbers are taken as they are, and texts go through the tokenizer.

    Attributes:
        columns: Those to take from a table, in the model's order; or names for an array's.
        label: The column or array that holds the labels, if it has none of the usual names.
        length: The most tokens of a text.
    """

    path: Path
    columns: Sequence[str] | None = None
    label: str | None = None
    tokenizer: Any = None
    length: int = 128

    def read(self, tell: Tell) -> Held:
        """Up to 1,000 samples, spread over the file."""
        try:
            if not self.path.is_file():
                raise ValueError("there is no such file")
            suffix = self.path.suffix.lower()
            if suffix == ".txt":
                lines = [line.strip() for line in self.path.read_text("utf-8-sig").split("\n") if line.strip()]
                return Held(self._tokens(_spread({"text": np.array(lines, object)}, tell)), None)
            return self._table(tell) if suffix in (*sheets.CSV_SUFFIXES, ".parquet") else self._arrays(tell)
        except ValueError as error:
            raise ValueError(f"Cannot use {self.path}: {str(error).rstrip('.')}.") from error

    def _arrays(self, tell: Tell) -> Held:
        is_npy = self.path.suffix.lower() == ".npy"
        found: Any = checkpoints.read_npy(self.path.read_bytes()) if is_npy else checkpoints.read(self.path, _LIMITS)
        arrays = dict(found) if isinstance(found, Mapping) else {"x": found}
        if not all(isinstance(name, str) and isinstance(part, Tensor) and part.ndim for name, part in arrays.items()):
            raise ValueError("it must hold one array, or named ones, with a row for each sample")
        parts = _spread(arrays, tell)
        labels = self._pop_labels(parts)
        samples = next(iter(parts.values())) if len(parts) == 1 else parts
        return Held(samples, None if labels is None else labels.detach().double().numpy(), self.columns)

    def _table(self, tell: Tell) -> Held:
        sheet = sheets.read(self.path)
        labels = self._pop_labels(sheet := _spread(sheet, tell))
        if self.columns:
            sheet = {name: sheet[_found(name, sheet)] for name in self.columns}
        if self.tokenizer is not None:
            return Held(self._tokens({name: cells for name, cells in sheet.items() if cells.dtype == object}), labels)
        for name, cells in sheet.items():
            if cells.dtype == object:
                raise ValueError(
                    f"column {name!r} holds words. Write it as the numbers that the model takes, "
                    "leave it out with --columns, or give --tokenizer if it is the text"
                )
            if not np.isfinite(cells).all():
                raise ValueError(f"column {name!r} has an empty cell. Fill it as the clients do")
        return Held(torch.from_numpy(np.stack(list(sheet.values()), axis=1)), labels, list(sheet))

    def _pop_labels(self, parts: dict[str, Any]) -> Any:
        usual = (name for name in parts if name.lower() in _LABELS and name not in (self.columns or ()))
        name = _found(self.label, parts) if self.label else next(usual, None)
        labels = None if name is None else parts.pop(name)
        if not parts:
            raise ValueError("it holds nothing but labels")
        return labels

    def _tokens(self, texts: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        if not callable(self.tokenizer):
            raise ValueError("texts need a --tokenizer that can be called as those of transformers are")
        if len(texts) != 1 and not (self.columns and len(texts) == 2):
            raise ValueError(f"it has {len(texts)} columns of words. Name the text, or a pair, with --columns")
        columns = (cells.tolist() for cells in texts.values())
        return dict(
            self.tokenizer(*columns, padding=True, truncation=True, max_length=self.length, return_tensors="pt")
        )


def _found(name: str, parts: Mapping[str, Any]) -> str:
    """Letter case does not matter."""
    for key in parts:
        if key.lower() == name.lower():
            return key
    raise ValueError(unknown("column", name, parts))


def _spread(parts: Mapping[str, Any], tell: Tell) -> dict[str, Any]:
    lengths = {name: len(part) for name, part in parts.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"each array must have a row for each sample, but their lengths are {lengths}")
    if not (count := max(lengths.values(), default=0)):
        raise ValueError("it is empty")
    if (step := -(-count // _MOST_SAMPLES)) > 1:
        tell(f"{len(range(0, count, step)):,} of the {count:,} samples were used, evenly spread.")
    return {name: part[::step] for name, part in parts.items()}
