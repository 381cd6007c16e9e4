"""A conformance check for stages, your own included."""

import copy
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from fedsieve.core import seeds
from fedsieve.core.pipeline import aggregates
from fedsieve.core.stage import Stage
from fedsieve.core.verdict import RoundResult
from fedsieve.defense import Defense
from fedsieve.stages.mean import Mean

Weights = Mapping[str, Tensor]


def check_stage(stage: Stage) -> None:
    """Raise AssertionError, saying why, unless the stage keeps the promises that `Defense` makes.

    On a tiny BatchNorm model it must ignore the order of uploads, change none of them, continue
    exactly after `save` and `load`, and cope with one client and with identical updates.
    """
    with seeds.seeded_globals(torch.device("cpu"), "check"):
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
        samples = torch.randn(16, 1, 8, 8)
    weights = model.state_dict()

    def new() -> Defense:
        recipe = [copy.deepcopy(stage), *([] if aggregates(stage) else [Mean()])]
        return Defense(model, recipe, samples=samples, labels=torch.arange(16) % 3, seed=0, min_updates=1)

    def played(defense: Defense, clients: Mapping[int, int]) -> RoundResult:
        """A round in which each client's update is drawn from the seed that it maps to."""
        sent = defense.begin_round(weights)
        updates = {client: _nudged(sent, seed) for client, seed in clients.items()}
        result = defense.finish_round(updates)
        _expect(all(_equal(updates[c], _nudged(sent, seed)) for c, seed in clients.items()), "changed an upload")
        _expect(all(tensor.isfinite().all() for tensor in result.weights.values()), "gave weights that are not finite")
        scores = [score for verdict in result.verdicts.values() for score in verdict.scores.values()]
        _expect(all(map(math.isfinite, scores)), "gave a score that is not finite")
        _expect(not any("out of range" in note for note in result.notes), "gave an aggregate that is not finite")
        return result

    first, second = ({client: client + offset for client in range(7)} for offset in (0, 100))
    defense, restarted = new(), new()
    _expect(_agree(played(defense, first), played(new(), dict(reversed(first.items())))), "is not repeatable")
    with tempfile.TemporaryDirectory() as folder:
        defense.save(Path(folder, "state"))
        restarted.load(Path(folder, "state"))
    _expect(_agree(played(defense, second), played(restarted, second)), "keeps state outside context.state")
    played(new(), {0: 0})
    played(new(), dict.fromkeys(range(7), 0))


def _nudged(sent: Weights, seed: int) -> dict[str, Tensor]:
    generator = seeds.generator(seed)
    return {name: t + (0.003 * torch.randn(t.shape, generator=generator)).to(t) for name, t in sent.items()}


def _equal(first: Weights, second: Weights) -> bool:
    return all(torch.equal(first[name], second[name]) for name in first)


def _agree(first: RoundResult, second: RoundResult) -> bool:
    return first.verdicts == second.verdicts and _equal(first.weights, second.weights)


def _expect(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(f"The stage {fault}.")
