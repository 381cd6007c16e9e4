"""Saving and loading."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import cohort, defense, same, tiny_model

from fedsieve.core import storage


@pytest.mark.parametrize("mid_round", [False, True])
def test_a_restart_changes_nothing(recipe, mid_round, tmp_path):
    def restarted(guard):
        guard.save(tmp_path / "state")
        fresh = defense(recipe, model, seed=None)
        fresh.load(tmp_path / "state")
        return fresh

    model = tiny_model()
    steady, shaky, weights = defense(recipe, model), defense(recipe, model), model.state_dict()
    for number in range(3):
        sent = steady.begin_round(weights)
        assert same(shaky.begin_round(weights), sent)
        shaky = restarted(shaky) if mid_round else shaky
        expected, result = (guard.finish_round(cohort(sent, seed=number)) for guard in (steady, shaky))
        assert same(result.weights, expected.weights)
        assert result.verdicts == expected.verdicts
        shaky, weights = restarted(shaky), result.weights


def test_a_state_dict_is_not_changed_by_later_rounds():
    model = tiny_model()
    guard = defense("indicator", model)
    kept = guard.state_dict()
    first = guard.begin_round(model.state_dict())
    assert (kept["state"]["open"], kept["state"]["stages"][0]) == (None, {})
    guard.finish_round(cohort(first))
    guard.load_state_dict(kept)
    assert guard.finish_round(cohort(guard.begin_round(model.state_dict()))).round == 1


def test_state_is_private_and_a_failed_save_keeps_the_old_one(tmp_path, monkeypatch):
    guard, path = defense("fedavg", tiny_model()), tmp_path / "kept" / "state"
    guard.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    before = path.read_bytes()
    guard.begin_round(tiny_model().state_dict())
    monkeypatch.setattr(storage.os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        guard.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_foreign_state_is_refused_by_name(tmp_path, monkeypatch):
    guard, path = defense("fedavg", tiny_model()), tmp_path / "state"

    def refused(message):
        with pytest.raises(ValueError, match=message):
            guard.load(path)

    defense("default", tiny_model()).save(path)
    refused("another recipe.*TriggerBank")
    defense("fedavg", tiny_model(classes=5)).save(path)
    refused(r"another model: '4\.bias'")
    path.write_bytes(path.read_bytes()[:40])
    refused("damaged")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path)
    refused("no fedsieve state")
    with monkeypatch.context() as future:
        future.setattr(storage, "FORMAT", 2)
        guard.save(path)
    refused("format 2")


def from_when_vectors_held_frozen_parameters(recipe, name):
    """A defence that goes on from four rounds and an open fifth, and that round's weights."""
    model = tiny_model()
    model[0].requires_grad_(False)
    guard = defense(recipe, model)
    guard.load(Path(__file__).parent / "stored" / name)
    return guard, guard.state_dict()["state"]["open"]["before"]


def test_old_pulls_are_undone_in_the_right_places_when_a_layer_is_frozen():
    guard, before = from_when_vectors_held_frozen_parameters("default", "format-1-frozen.state")
    name, old = "1:'client-4'", storage.load_tree(Path(__file__).parent / "stored/format-1-frozen.state", "cpu")
    guard.state_dict()["state"]["ledger"]["entries"][name]["convicted"] = True
    result = guard.finish_round(dict.fromkeys("ab", before))
    assert (result.round, result.undone) == (5, ((1, "client-4"),))
    assert torch.equal(result.weights["0.weight"], before["0.weight"])
    pull = old["state"]["ledger"]["entries"][name]["pull"]
    torch.testing.assert_close(before["4.bias"] - result.weights["4.bias"], pull[-3:].float())


def test_the_earlier_banks_updates_and_proven_triggers_go_on():
    old = storage.load_tree(Path(__file__).parent / "stored/format-1-frozen.state", "cpu")
    (bank,) = (own for own in old["state"]["stages"] if "updates" in own)
    bank["bank"][0]["evidence"], model = 9.0, tiny_model()
    model[0].requires_grad_(False)
    (guard := defense("default", model)).load_state_dict(old)
    ours = guard.state_dict()["state"]["stages"][1]
    assert len(ours["recent"]) > 20
    assert [(u["round"], u["client"]) for u in ours["recent"]] == [(u["round"], u["client"]) for u in bank["updates"]]
    assert torch.equal(ours["candidates"][0]["values"], bank["bank"][0]["offset"])
    result = guard.finish_round(cohort(old["state"]["open"]["before"], seed=4))
    assert not result.calibrating and all("trigger" in verdict.scores for verdict in result.verdicts.values())


def test_old_histories_of_foolsgold_go_on_when_a_layer_is_frozen():
    guard, before = from_when_vectors_held_frozen_parameters("foolsgold", "format-1-frozen-foolsgold.state")
    (span,) = (own["span"] for own in guard.state_dict()["state"]["stages"] if own)
    assert slice(*span) == guard.layout.by_name["4.weight"].span
    result = guard.finish_round(cohort(before, seed=4))
    assert result.aggregated and not result.calibrating
