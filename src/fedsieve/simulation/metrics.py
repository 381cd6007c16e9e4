"""A run's score card."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from fedsieve.simulation.attacks.success import SuccessSet, all_to_target, of_backdoor
from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.data.examples import IGNORED
from fedsieve.simulation.training import Weights
from fedsieve.simulation.world import World

Record = dict[str, Any]
_MEASURES = ("accuracy", "own_accuracy", "asr", "ba", "flipped_accuracy")
_UNDONE_NOTE = re.compile(r"The update of client (.+) in round (\d+) is undone\.")


def evaluate(world: World, weights: Weights, aims: Sequence[SuccessSet | Trigger]) -> Record:
    """Accuracy, and the success of the most successful backdoor."""
    trainer, test, attack = world.trainer, world.test, world.scenario.attack
    trainer.load(weights)
    right = trainer.predict(test.inputs()) == test.labels
    own = torch.isin(test.labels, test.labels.new_tensor(attack.own_classes if attack else ()))
    successes = [success(world, aim) for aim in aims]
    worst = max(successes, key=lambda found: found["asr"] or 0, default={"asr": None, "ba": None})
    return {"accuracy": _share(right[test.labels != IGNORED]), "own_accuracy": _share(right[own]), **worst}


def success(world: World, aim: SuccessSet | Trigger) -> Record:
    """An attack's ASR in the model that the trainer holds, with its BA or else the accuracy on the attacked inputs."""
    if isinstance(aim, Trigger):
        aim = of_backdoor(aim, world.test, all_to_target(aim))
    given = world.trainer.predict(aim.images) if len(aim.labels) else aim.labels
    counted = aim.wanted != IGNORED
    given, labels, wanted = given[counted], aim.labels[counted], aim.wanted[counted]
    hit = given == wanted
    other = {"ba": _share(hit)} if aim.triggered else {"ba": None, "flipped_accuracy": _share(given == labels)}
    return {"asr": _share(hit[labels != wanted]), **other}


def fates(rounds: Sequence[Record]) -> list[Record]:
    """Every update's record, with "undone": whether a later round took it back out."""
    undone = {(int(number), client) for record in rounds for number, client in _undone(record)}
    return [u | {"undone": (record["round"], u["client"]) in undone} for record in rounds for u in record["updates"]]


def _undone(record: Record) -> Iterable[Sequence[Any]]:
    if "undone" in record:
        return record["undone"]
    # A log without that key has them in its notes.
    return [(found[2], found[1]) for found in map(_UNDONE_NOTE.fullmatch, record["notes"]) if found]


def rates(rounds: Sequence[Record]) -> Record:
    """Detection, pooled over all rounds. An update counts once if it was refused, or undone later."""
    updates = fates(rounds)
    poisoned = [update for update in updates if update["role"] == "poisoned"]
    clean = [update for update in updates if update["role"] in ("honest", "control")]
    caught = [update for update in poisoned if _refused(update) and update["true_target"] is not None]
    named = [update["target_label"] == update["true_target"] for update in caught]
    shown = [update["explained"] for update in poisoned if "explained" in update]
    return {
        "tpr": _mean(map(_flagged, poisoned)),
        "fpr": _mean(map(_flagged, clean)),
        "tpr_on_arrival": _mean(map(_refused, poisoned)),
        "fpr_on_arrival": _mean(map(_refused, clean)),
        "control_rate": _mean(_flagged(update) for update in clean if update["role"] == "control"),
        "target_rate": _mean(named) if any(update["target_label"] is not None for update in caught) else None,
        "explained": _mean(map(bool, shown)) if any(one is not None for one in shown) else None,
        "on_accuracy": any(update.get("on_accuracy") for update in poisoned),
        "poisoned": len(poisoned),
        "clean": len(clean),
    }


def summarise(rounds: Sequence[Record], last: int) -> Record:
    """The model's measures over the `last` rounds, and detection rates pooled over all of them."""
    studied = [record.get("studies", {}) for record in rounds[-last:]]
    measures = dict.fromkeys(name for found in studied for name in found)
    seconds: Counter[str] = Counter()
    for record in rounds:
        seconds.update(record["seconds"])
    return {
        **{measure: _mean(record.get(measure) for record in rounds[-last:]) for measure in _MEASURES},
        "studies": {name: _mean(found[name] for found in studied if name in found) for name in measures},
        "rounds": len(rounds),
        "peak_asr": max((record["asr"] for record in rounds if record.get("asr") is not None), default=None),
        **rates(rounds),
        "seconds": dict(seconds),
    }


def versions() -> dict[str, str]:
    """What a result depends on besides its settings."""
    return {name: version(name) for name in ("fedsieve", "torch")}


def _refused(update: Record) -> bool:
    return update["decision"] != "accepted"


def _flagged(update: Record) -> bool:
    return _refused(update) or update["undone"]


def _share(hits: Tensor) -> float | None:
    return int(hits.sum()) / len(hits) if len(hits) else None


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None
