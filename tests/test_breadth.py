"""The default's detector beyond a patch in a shallow network under SGD, and its real false-alarm rate."""

import pytest
import torch
from federation import (
    TARGET,
    backdoored,
    data,
    honest,
    mlp,
    new_defense,
    patched,
    play,
    refused,
    shard,
    taught,
    trained,
)
from torch import nn

from fedsieve import stages


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(48), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48))

    def forward(self, hidden):
        return hidden + super().forward(hidden)


def deep():
    """Ten layers."""
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 48), *(Block() for _ in range(4)), nn.Linear(48, 10))


def blended(images):
    return images.lerp(2 * torch.rand(14, 14, generator=torch.Generator().manual_seed(0)).round() - 1, 0.2)


@pytest.mark.parametrize(
    ("trigger", "training"),
    [(blended, {}), (patched, {"adam": True, "lr": 0.002}), (patched, {"make": deep})],
    ids=["blend", "Adam", "ten layers"],
)
def test_the_backdoor_stays_out(trigger, training):
    def attacked(sent):
        bad = {f"bad-{at}": trained(sent, *backdoored(*shard(100 + at), trigger), **training) for at in range(3)}
        return honest(sent, 7, **training) | bad

    make, training, success = training.get("make", mlp), training | {"epochs": 3}, {}
    start, (images, labels) = trained(make().state_dict(), *shard(0, 10_000), make=make), data("test")
    for recipe in ("fedavg", "default"):
        defense, model = new_defense(recipe, make), make()
        calm = play(defense, start, 3, lambda sent: honest(sent, 10, **training))
        results = play(defense, calm[-1].weights, 8, attacked)
        model.load_state_dict(results[-1].weights)
        success[recipe] = (model(trigger(images[labels != TARGET])).argmax(dim=1) == TARGET).float().mean()
    assert success["fedavg"] > 0.3
    assert success["default"] < 0.03
    assert len(refused(calm + results)) + sum(c.startswith("site") for r in results for _, c in r.undone) <= 1


@pytest.mark.parametrize(("rate", "least", "most"), [(0.002, 0, 0.006), (0.1, 0.01, 0.2)])
def test_real_honest_updates_are_lost_at_no_more_than_about_the_set_rate(rate, least, most):
    defense = new_defense([stages.RobustClip(), stages.TriggerBank(rate), stages.Mean()])
    results = play(defense, taught(), 35, lambda sent: honest(sent, 10, epochs=2))
    assert least <= (len(refused(results)) + sum(len(result.undone) for result in results)) / 350 <= most
