"""A suite's file, and the cells that it stands for."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from fedsieve.core.names import unknown
from fedsieve.simulation import config

Settings = dict[str, Any]
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("*.toml"))}


class Entry(config.Section):
    """One scenario of a suite, or with `grid`, one for each combination of its values."""

    group: str = ""
    use: list[str] = Field(default_factory=list)
    set: Settings = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


class Suite(config.Section):
    summary: str = ""
    extends: str | None = None
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = Field(default_factory=lambda: [0])
    base: Settings = Field(default_factory=dict)
    presets: dict[str, Settings] = Field(default_factory=dict)
    scenarios: Annotated[dict[str, Entry], Field(min_length=1)]


@dataclass(frozen=True)
class Cell:
    """One run: its scenario lists one defence."""

    name: str
    group: str
    scenario: config.Scenario

    @property
    def defense(self) -> str:
        return self.scenario.defenses[0]

    @property
    def key(self) -> str:
        """Changes whenever a setting does, so that a stale result is never taken for a finished one."""
        digest = hashlib.sha256(self.scenario.model_dump_json(exclude_defaults=True).encode()).hexdigest()
        return f"{self.defense.replace(':', '.')}-{digest[:16]}"


def locate(name: str) -> Path:
    """A built-in suite's file, or a user's."""
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    if not Path(name).is_file():
        raise ValueError(f"{unknown('suite', name, BUILT_IN)} Or give the path of a TOML file.")
    return Path(name)


def read(path: Path) -> Suite:
    """The suite in a file. One that extends a built-in suite can `use` its presets and its scenarios."""
    suite = config.parse(Suite, config.read_toml(path))
    if suite.extends is None:
        return suite
    if suite.extends not in BUILT_IN:
        raise ValueError(f"extends: {unknown('built-in suite', suite.extends, BUILT_IN)}")
    parent = read(BUILT_IN[suite.extends])
    inherited = {name: _variants(parent, name, entry)[0][1] for name, entry in parent.scenarios.items()}
    presets = {**parent.presets, **inherited, **suite.presets}
    return suite.model_copy(update={"base": _merged(parent.base, suite.base), "presets": presets})


def cells(suite: Suite, folder: Path, seeds: Sequence[int] = (), only: Sequence[str] = ()) -> list[Cell]:
    """Every cell, checked, with data paths relative to `folder`. `only` names scenarios or groups."""
    known = [*suite.scenarios, *sorted({entry.group for entry in suite.scenarios.values()} - {""})]
    for name in set(only) - set(known):
        raise ValueError(unknown("scenario or group", name, known))
    found = []
    for seed, (name, entry) in itertools.product(dict.fromkeys(seeds or suite.seeds), suite.scenarios.items()):
        if only and name not in only and entry.group not in only:
            continue
        for label, settings in _variants(suite, name, entry):
            try:
                scenario = config.parse(config.Scenario, {**settings, "seed": seed}, folder)
            except ValueError as error:
                raise ValueError(f"In scenario {label!r}: {error}") from None
            for defense in scenario.defenses:
                options = {defense: scenario.options[defense]} if defense in scenario.options else {}
                found.append(
                    Cell(label, entry.group, scenario.model_copy(update={"defenses": [defense], "options": options}))
                )
    return found


def _variants(suite: Suite, name: str, entry: Entry) -> list[tuple[str, Settings]]:
    for preset in set(entry.use) - suite.presets.keys():
        raise ValueError(f"In scenario {name!r}: {unknown('preset', preset, suite.presets or ['(none)'])}")
    layers = [suite.base, *(suite.presets[preset] for preset in entry.use), entry.set]
    variants = []
    for values in itertools.product(*entry.grid.values()):
        point = dict(zip(entry.grid, values, strict=True))
        label = " ".join([name, *(f"{path.rpartition('.')[2]}={value}" for path, value in point.items())])
        variants.append((label, functools.reduce(_merged, [*layers, *map(_nested, point.items())])))
    return variants


def _nested(setting: tuple[str, Any]) -> Settings:
    path, value = setting
    return functools.reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)


def _merged(under: Settings, over: Settings) -> Settings:
    both = [key for key, value in over.items() if isinstance(value, dict) and isinstance(under.get(key), dict)]
    return {**under, **over, **{key: _merged(under[key], over[key]) for key in both}}
