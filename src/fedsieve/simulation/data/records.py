"""A data set from the rows of a CSV or Parquet file: a table, texts to classify, or running text."""

import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsieve.core.names import unknown
from fedsieve.simulation.config import Data
from fedsieve.simulation.data import folders, sheets, split, tables, texts
from fedsieve.simulation.data.arrays import MOST_CLASSES
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.examples import Examples
from fedsieve.simulation.data.notes import listed, warn
from fedsieve.simulation.data.sheets import Sheet
from fedsieve.simulation.data.words import Words


def dataset(settings: Data, pretrained: Callable[[], texts.Tokenizer] | None) -> Dataset:
    """With no test file, every fifth row of each class is held out. `pretrained` loads a model's tokenizer."""
    running = settings.kind == "next-token"
    train = _read(settings.source, settings)
    kind = settings.kind if settings.kind != "auto" else "text" if settings.text.lower() in _lower(train) else "table"
    # What a row cannot do without, by the setting that names it.
    needed = ({} if running else {"label": settings.label}) | ({} if kind == "table" else {"text": settings.text})
    train = _complete(train, needed | ({"split_by": settings.split_by} if settings.split_by else {}))
    for setting in ("categorical", "ignore"):
        for name in getattr(settings, setting):
            _column(train, setting, name)
    if settings.test:
        try:
            test = _complete(_read(settings.test, settings), needed)
        except ValueError as error:
            raise ValueError(f"in data.test, {settings.test}, {error}") from error
    else:
        marks = np.zeros(_length(train)) if running else _column(train, "label", settings.label)
        held = split.held_out(split.numbered(marks)).numpy()
        train, test = _rows(train, ~held), _rows(train, held)
    groups = split.numbered(_column(train, "split_by", settings.split_by)) if settings.split_by else None

    if kind == "table":
        classes, labels = _labels(train, test, settings.label)
        unused = {name.lower() for name in (settings.label, settings.split_by or "", *settings.ignore)}
        features = {name: cells for name, cells in train.items() if name.lower() not in unused}
        columns, *inputs = tables.encoded(features, test)
        for column in columns:
            _note_spellings(column.name, column.categories)
        parts = Examples(inputs[0], labels[0], groups), Examples(inputs[1], labels[1])
        return tables.Table(*parts, classes, kind, columns=columns)

    written = [_column(part, "text", settings.text) for part in (train, test)]
    tokenizer = pretrained() if pretrained else Words(written[0], settings.vocabulary)
    if running:
        classes = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        parts = (
            texts.windows(tokenizer, written[0], groups, settings.length),
            texts.windows(tokenizer, written[1], None, settings.length),
        )
    else:
        classes, labels = _labels(train, test, settings.label)
        inputs = [texts.padded(tokenizer, part.tolist(), settings.length) for part in written]
        parts = Examples(inputs[0], labels[0], groups), Examples(inputs[1], labels[1])
    return texts.Text(*parts, classes, kind, tokenizer=tokenizer)


def _read(source: str, settings: Data) -> Sheet:
    as_text = [settings.label, settings.text, settings.split_by or "", *settings.categorical, *settings.ignore]
    return sheets.read(Path(source), as_text)


def _lower(sheet: Sheet) -> Sheet:
    return {name.lower(): cells for name, cells in sheet.items()}


def _column(sheet: Sheet, setting: str, name: str) -> np.ndarray:
    if (cells := _lower(sheet).get(name.lower())) is None:
        raise ValueError(f"data.{setting}: {unknown('column', name, sheet)}")
    return cells


def _length(sheet: Sheet) -> int:
    return len(next(iter(sheet.values())))


def _rows(sheet: Sheet, chosen: np.ndarray) -> Sheet:
    return {name: cells[chosen] for name, cells in sheet.items()}


def _complete(sheet: Sheet, needed: dict[str, str]) -> Sheet:
    for setting, name in needed.items():
        filled = _column(sheet, setting, name) != ""
        if not filled.any():
            raise ValueError(f"its column {name!r} is empty")
        if not filled.all():
            warn(f"Skipped {(~filled).sum():,} of {len(filled):,} rows, whose {name!r} is empty.")
            sheet = _rows(sheet, filled)
    return sheet


def _note_spellings(name: str, values: Iterable[str]) -> None:
    """Warn of a value that looks like another, typed differently. Codes may rightly differ so little."""
    seen: dict[str, str] = {}
    for value in values:
        if (first := seen.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)) != value:
            warn(f"{first!r} and {value!r} in column {name!r} count as two values. If they are one, spell them alike.")
            return


def _labels(train: Sheet, test: Sheet, name: str) -> tuple[list[str], list[Tensor]]:
    """The classes' names, and both splits' labels."""
    marks = [_column(part, "label", name) for part in (train, test)]
    classes = folders.class_names({*marks[0], *marks[1]})
    if len(classes) > min(MOST_CLASSES, (len(marks[0]) + len(marks[1])) / 2):
        raise ValueError(f"its column {name!r} has {len(classes):,} different values, so it holds no classes")
    _note_spellings(name, classes)
    if unseen := sorted({*marks[1]} - {*marks[0]}):
        warn(f"No training row has the test rows' labels {listed(unseen)}.")
    numbers = {label: number for number, label in enumerate(classes)}
    return classes, [torch.tensor([numbers[mark] for mark in part]) for part in marks]
