"""The contract of `Defense`: construction, side effects, monitor mode, alarms and unusual models."""

import copy
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from helpers import cohort, defense, images, play, same, tiny_model
from torch import nn

from fedsieve import Decision, Defense, Stage, Verdict, stages


@dataclass(frozen=True)
class Refuse(Stage):
    count: int

    def inspect(self, context, cohort):
        return {client: Verdict(Decision.REJECTED, "Refused.") for client in list(cohort)[: self.count]}


def test_fedavg_weighs_by_counts_and_moves_at_the_server_rate():
    model = nn.Linear(1, 1, bias=False)
    updates = {"a": {"weight": torch.tensor([[1.0]])}, "b": {"weight": torch.tensor([[4.0]])}}
    for counts, rate, expected in ((None, 1, 2.5), ({"a": 3, "b": 1}, 1, 1.75), (None, 0.5, 1.25), (None, 2, 5)):
        guard = Defense(model, "fedavg", server_lr=rate)
        guard.begin_round({"weight": torch.zeros(1, 1)})
        assert guard.finish_round(updates, counts).weights["weight"].item() == expected


def test_nothing_of_the_callers_is_touched(recipe):
    model = tiny_model().train()
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    guard = defense(recipe, model)
    updates = cohort(guard.begin_round(model.state_dict()))
    copies = copy.deepcopy(updates)
    guard.finish_round(updates)
    assert same(model.state_dict(), weights)
    assert model.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert all(same(updates[client], copies[client]) for client in updates)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_caller_may_reuse_its_tensors_during_a_round(recipe):
    model = tiny_model()
    expected = play(recipe, model)
    guard = defense(recipe, model)
    sent = guard.begin_round(model.state_dict())
    updates = cohort(sent)
    for tensor in (*sent.values(), *model.state_dict().values()):
        tensor.zero_()
    assert same(guard.finish_round(updates).weights, expected.weights)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_changes_nothing(recipe, mode):
    model = tiny_model()
    with mode():
        result = play(recipe, model)
    assert same(result.weights, play(recipe, model).weights)


def test_monitor_mode_gives_the_same_verdicts_and_the_plain_mean():
    def add_invalid(updates):
        return {**updates, "broken": {}}

    model, recipe = tiny_model(), [stages.NormClip(1e-4), Refuse(3), stages.Mean()]
    watching, acting = play(recipe, model, add_invalid, monitor=True), play(recipe, model, add_invalid)
    assert watching.verdicts == acting.verdicts
    assert same(watching.weights, play("fedavg", model).weights)
    assert not same(watching.weights, acting.weights)


def test_rejecting_everyone_removes_the_probe_and_raises_an_alarm():
    model = tiny_model()
    guard = defense([stages.Indicator(size=32, epochs=2, published=True), Refuse(7), stages.Mean()], model)
    results = [guard.finish_round(cohort(guard.begin_round(model.state_dict()))) for _ in range(3)]
    assert all(same(result.weights, model.state_dict()) for result in results)
    assert "every update was rejected" in results[0].notes[-1]
    assert [len(result.alarms) for result in results] == [0, 0, 1]


@dataclass(frozen=True)
class Mend(Refuse):
    def repair(self, context, cohort, verdicts):
        return {c: replace(verdicts[c], decision=Decision.REPAIRED) for c in list(cohort)[: self.count]}


@pytest.mark.parametrize("order", [1, -1])
def test_a_stage_that_mends_its_own_finding_lifts_no_other(order):
    verdicts = play([*[Refuse(1), Mend(2)][::order], stages.Mean()], tiny_model()).verdicts
    assert [verdict.decision for verdict in verdicts.values()][:3] == ["rejected", "repaired", "accepted"]


def test_the_clipping_bound_is_the_median_of_all_uploads():
    guard = Defense(nn.Linear(1, 1, bias=False), [Refuse(2), stages.NormClip(), stages.Mean()])
    guard.begin_round({"weight": torch.zeros(1, 1)})
    result = guard.finish_round({n: {"weight": torch.tensor([[v]])} for n, v in enumerate([10.0, 11.0, 1.0, 2.0, 3.0])})
    assert result.verdicts[4].scores["bound"] == 3
    assert result.weights["weight"].item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "defualt"}, "did you mean 'default'"),
        ({}, "samples="),
        ({"recipe": "indicator"}, "ood="),
        ({"recipe": "detrigger"}, "samples="),
        ({"recipe": [stages.NormClip()]}, "exactly one aggregates"),
        ({"samples": images(3)}, "at least 8"),
        ({"samples": images().byte()}, "must be floats"),
        ({"samples": images()[0]}, r"\(N, C, H, W\)"),
        ({"samples": images() * torch.nan}, "NaN"),
        ({"samples": torch.zeros(16, 3, 8, 8)}, "gives no logits"),
        ({"samples": images(), "labels": torch.zeros(3, dtype=torch.int64)}, "each of the 16"),
        ({"samples": images(), "labels": torch.arange(16)}, "0 to 2"),
        ({"samples": images(), "server_lr": 0}, "server_lr"),
    ],
)
def test_construction_names_what_is_wrong(arguments, message):
    with pytest.raises(ValueError, match=message):
        Defense(tiny_model(), **arguments)


def test_calls_out_of_turn_are_explained_and_lose_nothing():
    model = tiny_model()
    guard = defense("fedavg", model)
    with pytest.raises(RuntimeError, match="begin_round"):
        guard.finish_round({})
    with pytest.raises(ValueError, match=r"4\.weight"):
        guard.begin_round(tiny_model(classes=5).state_dict())
    updates = cohort(guard.begin_round(model.state_dict()))
    with pytest.raises(TypeError, match="mappings"):
        guard.finish_round(list(updates.values()))
    assert guard.finish_round(updates).round == 1


class Unusual(nn.Module):
    """Tied weights, an unused layer, a mask of infinities, dropout, `view`, and an output with `.logits`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.drop, self.out = nn.Dropout(), nn.Linear(64, 2)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("centres", torch.randn(4, 2))

    def forward(self, batch):
        hidden = self.second(self.first(batch.view(len(batch), -1)).relu())
        return SimpleNamespace(logits=self.out(self.drop(hidden)))


def test_an_unusual_model_works_and_its_ties_hold(recipe):
    def tie(updates):
        return {c: s if c == "client-0" else {**s, "second.weight": s["first.weight"]} for c, s in updates.items()}

    model = Unusual()
    result = play(recipe, model, tie)
    assert "tied" in result.verdicts["client-0"].reason
    assert result.aggregated
    assert torch.equal(result.weights["first.weight"], result.weights["second.weight"])
    assert torch.equal(result.weights["mask"], model.mask)


def test_a_wrapped_model_keeps_its_own_keys(recipe):
    def unwrap(updates):
        return {c: {k.removeprefix("module."): v for k, v in state.items()} for c, state in updates.items()}

    model = nn.DataParallel(tiny_model())
    result = play(recipe, model, unwrap)
    assert result.aggregated
    assert list(result.weights) == list(model.state_dict())


def test_the_library_loads_no_simulator_and_the_command_no_torch():
    library = "from fedsieve import Defense; bad = {'fedsieve.simulation', 'typer', 'pydantic', 'matplotlib'}"
    command = "from fedsieve.cli import listing; listing.listing(); bad = {'torch'}"
    for code in (library, command):
        subprocess.run([sys.executable, "-c", f"{code}; import sys; assert not bad & set(sys.modules)"], check=True)
