"""The baseline defences on examples small enough to work out by hand."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from flwr.server.strategy import aggregate as flower
from helpers import QUICK, cohort, images, nudged, play, same, tiny_model
from torch import nn

from fedsieve import Defense, Stage, Verdict, recipes, stages
from fedsieve.testing import check_stage


def combine(recipe, rows, start=0.0, **options):
    """One round on a model that is a single row of weights."""
    rows = torch.tensor(rows, dtype=torch.float32).view(len(rows), 1, -1)
    defense = Defense(nn.Linear(rows.shape[2], 1, bias=False), recipe, seed=0, **options)
    defense.begin_round({"weight": torch.zeros_like(rows[0]) + torch.tensor(start)})
    result = defense.finish_round({client: {"weight": row} for client, row in enumerate(rows)})
    return result.weights["weight"][0].tolist(), result.verdicts


def rejected(verdicts):
    return [client for client, verdict in verdicts.items() if verdict.decision == "rejected"]


@pytest.mark.parametrize(
    ("recipe", "rows", "expected"),
    [
        (recipes.norm_clip(bound=2.5), [[3, 4], [3, 4]], [1.5, 2]),
        (recipes.weak_dp(bound=2.5, noise=0), [[3, 4], [0.5, 0]], [1, 1]),
        ("median", [1, 2, 3, 100], [2.5]),
        ("median", [1, 2, 100], [2]),
        ("trimmed-mean", [1, 2, 3, 4, 100], [3]),
        ("krum", [0, 1, 3, 7, 100], [1]),
        (recipes.multi_krum(attackers=1, keep=3), [0, 1, 3, 7, 100], [4 / 3]),
        ("multi-krum", [0, 1, 3, 7, 100], [2.75]),
        ("foolsgold", [[1, 0, 0], [1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]], [0.15, 0.2, 0.25]),
    ],
)
def test_worked_examples(recipe, rows, expected):
    assert combine(recipe, rows)[0] == pytest.approx(expected)


def test_krums_scores_and_its_need_for_enough_updates():
    assert [v.scores["krum"] for v in combine("krum", [0, 1, 3, 7, 100])[1].values()] == [10, 5, 13, 52, 18058]
    weights, verdicts = combine(recipes.krum(attackers=2), [1, 2, 3, 4, 5, 6])
    assert weights == [0]
    assert "more than 6 updates" in verdicts[0].reason


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("median", flower.aggregate_median),
        ("trimmed-mean", lambda results: flower.aggregate_trimmed_avg(results, 0.2)),
        ("krum", lambda results: flower.aggregate_krum(results, 2, 0)),
        ("multi-krum", lambda results: flower.aggregate_krum(results, 2, 8)),
    ],
)
def test_flower_agrees(name, theirs):
    model = nn.Sequential(nn.Linear(300, 200), nn.Linear(200, 3))  # larger than one block
    defense = Defense(model, name)
    updates = cohort(defense.begin_round(model.state_dict()), count=10)
    expected = theirs([([tensor.numpy() for tensor in state.values()], 1) for state in updates.values()])
    for ours, array in zip(defense.finish_round(updates).weights.values(), expected, strict=True):
        np.testing.assert_allclose(ours, array, atol=1e-7)


def test_fltrust_weighs_by_cosine_at_the_servers_length(monkeypatch):
    monkeypatch.setattr(stages.FLTrust, "check", lambda *_: None)
    monkeypatch.setattr(stages.FLTrust, "own_update", lambda *_: torch.tensor([1.0, 0.0]))
    weights, verdicts = combine("fltrust", [[3, 4], [2, 0], [-1, 0]])
    assert weights == pytest.approx([0.85, 0.3])
    assert rejected(verdicts) == [2]


def test_fltrust_trusts_a_client_that_learns_the_servers_task():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    nn.functional.cross_entropy(model(images()), torch.arange(16) % 2).backward()
    start = model.state_dict()
    moved = {sign: {n: start[n] - sign * p.grad for n, p in model.named_parameters()} for sign in (1, -1)}
    assert rejected(play("fltrust", model, lambda _: moved).verdicts) == [-1]


def test_foolsgold_remembers_by_id_within_its_limit():
    def weight_after_a_gap(memory):
        defense = Defense(nn.Linear(4, 1, bias=False), recipes.foolsgold(memory=memory))
        for rows in ({"a": 0, "b": 0, "c": 1}, {"x": 0, "y": 1, "z": 2}):
            defense.begin_round({"weight": torch.zeros(1, 4)})
            defense.finish_round({client: {"weight": 9 * torch.eye(4)[[row]]} for client, row in rows.items()})
        defense.begin_round({"weight": torch.zeros(1, 4)})
        result = defense.finish_round({c: {"weight": torch.eye(4)[[row]]} for row, c in enumerate("cab", 1)})
        return result.verdicts["a"].scores["weight"]

    assert (weight_after_a_gap(10), weight_after_a_gap(3)) == (0, 1)


def test_flame_keeps_the_majority_and_scales_its_noise_by_the_median_length():
    rows = np.zeros((5, 4000))
    rows[:, 0] = 10
    rows[:3, 0] += [1, 2, 3]
    rows[3, 1], rows[4, 2] = 4, 100
    weights, verdicts = combine("flame", rows, start=[10.0] + [0.0] * 3999)
    assert rejected(verdicts) == [3, 4]
    assert weights[0] == pytest.approx(12, abs=0.02)
    assert np.std(weights[1:]) == pytest.approx(0.003, rel=0.05)


def test_noise_leaves_running_statistics_alone():
    model = tiny_model()
    noisy, plain = play("weak-dp", model).weights, play("fedavg", model).weights
    assert (noisy["4.weight"] - plain["4.weight"]).std() == pytest.approx(0.025, rel=0.15)
    assert same(*({name: state[name] for name, _ in model.named_buffers()} for state in (noisy, plain)))


def test_rflbat_drops_the_cluster_of_colluders():
    rng = np.random.default_rng(0)
    rows = np.vstack([5 + 0.01 * rng.normal(size=(4, 50)), rng.normal(size=(8, 50))])
    dropped = rejected(combine("rflbat", rows)[1])
    assert dropped[:4] == [0, 1, 2, 3]
    assert len(dropped) <= 8


def test_deepsight_drops_the_cluster_that_learnt_one_label():
    def attack(updates):
        for seed in range(3):
            state = updates[seed] = nudged(model.state_dict(), seed, size=1e-4)
            state["4.weight"][0] += 0.05
            state["4.bias"][0] += 0.05
        return updates

    model = tiny_model(classes=10)
    assert rejected(play("deepsight", model, attack).verdicts) == [0, 1, 2]


@pytest.mark.parametrize("recipe", [recipes.neural_cleanse, recipes.tabor])
def test_inversion_finds_a_one_pixel_backdoor(recipe):
    # Each of five classes lights a row. The sixth row is dark, and one pixel of it is the trigger.
    rows = torch.eye(6)[:5].repeat_interleave(6, dim=1)
    backdoored = 3 * rows
    backdoored[2, -1] = 60
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 5, bias=False))
    defense = Defense(model, recipe(), samples=rows.view(5, 1, 6, 6), seed=0, min_updates=1)
    defense.begin_round({"1.weight": 3 * rows})
    verdict = defense.finish_round({0: {"1.weight": backdoored}}).verdicts[0]
    assert (verdict.decision, verdict.target_label) == ("rejected", 2)
    assert verdict.trigger.argmax() == 35


SHIPPED = {type(s).__name__: s for name, make in recipes.RECIPES.items() for s in QUICK.get(name) or make()}


@pytest.mark.parametrize("name", stages.__all__)
def test_every_shipped_stage_conforms(name):
    check_stage(SHIPPED[name])


@dataclass(frozen=True)
class Forgetful(Stage):
    seen: list = field(default_factory=list)

    def inspect(self, context, cohort):
        self.seen.append(context.round)
        return dict.fromkeys(cohort, Verdict(scores={"rounds": len(self.seen)}))


class Erratic(Stage):
    def inspect(self, context, cohort):
        return dict.fromkeys(cohort, Verdict(scores={"luck": random.random()}))


class Dividing(Stage):
    def aggregate(self, context, cohort):
        return cohort.mean() / (len(cohort) - 1)


@pytest.mark.parametrize(
    ("stage", "fault"), [(Forgetful(), "outside context.state"), (Erratic(), "repeatable"), (Dividing(), "not finite")]
)
def test_check_stage_catches_faults(stage, fault):
    with pytest.raises(AssertionError, match=fault):
        check_stage(stage)
