"""Undoing takes out what is in these weights, and no more."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from federation import accuracy, honest, mlp, new_defense, play, shard, taught, trained
from torch import nn

from fedsieve import Decision, Defense, Stage, Verdict, stages
from fedsieve.core import ledger


@dataclass(frozen=True)
class Regret(Stage):
    """In round `when`, convicts these clients' updates of round 1. It rejects those whose ids begin with "no"."""

    when: int
    clients: tuple = ("b",)

    def inspect(self, context, cohort):
        names = [ledger.key(1, repr(client)) for client in self.clients]
        context.ledger.watch(names)
        for name in names if context.round == self.when else ():
            context.ledger.convict(name)
        return {c: Verdict(Decision.REJECTED, "No.") for c in cohort if str(c).startswith("no")}


@dataclass(frozen=True)
class Halve(Stage):
    def finalize(self, context, cohort, weights):
        return weights.lerp(context.before, 0.5)


def server(*recipe, **options):
    return Defense(nn.Linear(3, 1, bias=False), recipe, **options)


def step(defense, row, moves, counts=None):
    sent = defense.begin_round({"weight": torch.tensor([row])})["weight"]
    result = defense.finish_round({c: {"weight": sent + torch.tensor(move)} for c, move in moves.items()}, counts)
    return result.weights["weight"][0].tolist(), result


ZERO = [0.0, 0.0, 0.0]
FIRST = {"a": [2.0, 0, 0], "b": [0, 4.0, 0]}
LATER = {"a": [0, 0, 1.0], "c": [0, 0, 1.0]}


def test_the_share_that_went_in_comes_out_once_and_is_reported():
    defense = server(Regret(2), stages.NormClip(3, True), stages.Mean(), server_lr=0.5, audit="audit.jsonl")
    row, _ = step(defense, ZERO, FIRST, {"a": 3, "b": 2})
    assert row == pytest.approx([0.6, 0.6, 0])
    row, result = step(defense, row, LATER)
    assert row == pytest.approx([0.6, 0, 0.5], abs=0.003)
    assert result.undone == ((1, "b"),)
    assert result.notes == ("The update of client 'b' in round 1 is undone.",)
    assert json.loads(Path("audit.jsonl").read_text().splitlines()[-1])["undone"] == [[1, "b"]]
    assert step(defense, row, LATER)[1].undone == ()


@pytest.mark.parametrize("elsewhere", [ZERO, [5.0, -7.0, 3.0]], ids=["rolled back", "unknown"])
def test_weights_without_the_update_lose_nothing(elsewhere):
    defense = server(Regret(2), stages.Mean())
    step(defense, ZERO, FIRST)
    row, result = step(defense, elsewhere, LATER)
    assert (row, result.undone, result.notes) == ([*elsewhere[:2], elsewhere[2] + 1], (), ())


def test_going_back_to_a_model_that_holds_it_undoes_it_again_even_after_rounding_and_a_restart():
    defense = server(Regret(2), stages.Mean())
    tainted, _ = step(defense, ZERO, FIRST)
    step(defense, step(defense, tainted, LATER)[0], LATER)
    defense.save("state")
    (defense := server(Regret(2), stages.Mean())).load("state")
    row, result = step(defense, [value + 0.001 for value in tainted], LATER)
    assert row == pytest.approx([1, 0, 1], abs=0.002)
    assert result.undone == ((1, "b"),)


@pytest.mark.parametrize("rest", [[stages.Median()], [stages.Mean(), Halve()]], ids=["median", "halved"])
def test_an_unknown_share_is_not_guessed(rest):
    defense = server(Regret(2), *rest)
    before, _ = step(defense, ZERO, FIRST | {"c": [0, 0.5, 0]})
    row, result = step(defense, before, LATER)
    assert (row[:2], result.undone) == (before[:2], ())


def test_a_round_that_changes_nothing_undoes_nothing_and_the_next_does():
    defense = server(Regret(2), stages.Mean())
    row, _ = step(defense, ZERO, FIRST)
    same, result = step(defense, row, {"no 1": ZERO, "no 2": ZERO})
    assert (same, result.undone, result.notes) == (row, (), ("The model is unchanged: every update was rejected.",))
    assert step(defense, row, LATER)[0] == [1, 0, 1]


def test_a_round_with_too_few_updates_loses_no_entry():
    defense = server(Regret(3), stages.Mean())
    row, _ = step(defense, ZERO, FIRST)
    step(defense, row, {})
    assert step(defense, row, LATER)[0] == [1, 0, 1]


def test_what_went_in_while_monitoring_is_undone_only_once_that_ends():
    defense = server(Regret(1, (2**64 - 1,)), stages.NormClip(0.1, True), stages.Mean(), monitor=True)
    row, _ = step(defense, ZERO, {"a": FIRST["a"], 2**64 - 1: FIRST["b"]})
    row, result = step(defense, row, LATER)
    assert (row, result.undone, result.notes) == ([1, 2, 1], (), ())
    defense.monitor = False
    row, result = step(defense, row, LATER)
    assert (row, result.undone) == (pytest.approx([1, 0, 1.1]), ((1, 2**64 - 1),))


def test_an_undoing_that_would_ruin_the_model_waits():
    defense = new_defense([Regret(2, ("site-a", "site-b")), stages.Guard(), stages.Mean()])
    start = mlp().state_dict()
    (first,) = play(defense, start, 1, lambda _: {"site-a": taught(), "site-b": trained(taught(), *shard(0))})
    (second,) = play(defense, first.weights, 1, lambda sent: honest(sent, 5))
    assert len(second.undone) < 2
    assert any("it would harm the model" in note for note in second.notes)
    assert accuracy(second.weights) > accuracy(first.weights) - 0.03 > 0.7
