"""Rounds in which only a part of the model travels."""

import kinds
import peft
import pytest
import torch
from helpers import cohort, defense, same, tiny_model

from fedsieve import Defense
from fedsieve.core import trees
from fedsieve.stages import Guard, Mean, RobustClip

PARTS = {"head": lambda name: name.startswith("4."), "fedbn": lambda name: not name.startswith("1.")}


def part_of(model, part):
    return {name: tensor for name, tensor in model.state_dict().items() if PARTS[part](name)}


def guarded(model, samples):
    return Defense(model, [RobustClip(), Guard(), Mean()], samples=samples, seed=0)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_travels_under_every_recipe_and_survives_a_restart(recipe, part, tmp_path):
    model = tiny_model()
    guard, weights = defense(recipe, model), part_of(model, part)
    for number in range(2):
        sent = guard.begin_round(weights)
        guard.save(tmp_path / "state")
        (fresh := defense(recipe, model)).load(tmp_path / "state")
        result, again = (each.finish_round(cohort(sent, seed=number)) for each in (guard, fresh))
        assert list(sent) == list(result.weights) == list(weights)
        assert same(result.weights, again.weights) and result.verdicts == again.verdicts
        assert all(verdict.decision != "invalid" for verdict in result.verdicts.values())
        weights = result.weights


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["word_embeddings"]}], ids=str)
def test_an_adapter_gives_the_same_under_either_names_or_in_the_whole_model(options):
    model, samples = kinds.lora(**options), kinds.encoded()
    own = {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.requires_grad}
    updates, results = cohort(own), []

    def as_peft(state):
        return peft.get_peft_model_state_dict(model, model.state_dict() | state, save_embedding_layers=False)

    for form in (dict, as_peft, lambda state: model.state_dict() | state):
        guard = guarded(model, samples)
        guard.begin_round(form(own))
        results.append(guard.finish_round({client: form(update) for client, update in updates.items()}))
        assert guard.layout.parameters.stop == sum(tensor.numel() for tensor in own.values())
        assert results[-1].aggregated
        torch.testing.assert_close(results[-1].weights, dict(form(results[0].weights)))


@pytest.mark.parametrize("whole", [False, True])
def test_the_base_model_is_neither_copied_nor_stored(whole, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(6, 2000), torch.nn.Linear(2000, 100), torch.nn.Linear(100, 3))
    model[:2].requires_grad_(False)
    guard = guarded(model, kinds.table())
    guard.begin_round({name: t for name, t in model.state_dict().items() if whole or name.startswith("2.")})
    guard.save(tmp_path / "state")
    assert (tmp_path / "state").stat().st_size < 10_000
    first, second = (replica.module[1].weight for replica in (guard._server.replica, guard._server.new_replica()))
    assert first.data_ptr() == second.data_ptr() != model[1].weight.data_ptr()


def test_frozen_weights_that_differ_from_the_models_are_the_ones_judged_with():
    model, samples = kinds.mlp(3), kinds.table()
    model[0].requires_grad_(False)
    guard, other = guarded(model, samples), kinds.mlp(3)
    sent = guard.begin_round(other.state_dict())
    assert same(sent, other.state_dict())
    torch.testing.assert_close(guard._server.replica.load(guard.layout.flatten(sent)).predict(samples), other(samples))


def test_other_tensors_may_travel_in_a_later_round():
    model = tiny_model()
    guard = defense("default", model)
    guard.finish_round(cohort(guard.begin_round(part_of(model, "head"))))
    kept = trees.copied(guard.state_dict()["state"]["stages"])
    guard.begin_round(model.state_dict())  # abandoned
    guard.begin_round(part_of(model, "head"))
    assert repr(guard.state_dict()["state"]["stages"]) == repr(kept)
    result = guard.finish_round(cohort(guard.begin_round(model.state_dict())))
    assert result.round == 2 and result.aggregated and "starts afresh" in result.notes[0]


def test_an_upload_must_have_the_keys_that_were_sent():
    model = tiny_model()
    guard = defense("fedavg", model)
    updates = cohort(sent := guard.begin_round(part_of(model, "head")))
    extra = {"whole": model.state_dict(), "short": {"4.bias": sent["4.bias"]}, "list": list(sent.values())}
    verdicts = guard.finish_round(updates | extra).verdicts
    assert "which the broadcast has not" in verdicts["whole"].reason
    assert "lacks '4.weight'" in verdicts["short"].reason
    assert verdicts["list"].decision == "accepted"


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, "empty"),
        ({"4.wieght": torch.zeros(3, 144)}, "nearest is '4.weight'"),
        ({"1.running_mean": torch.zeros(4)}, "none of the model's parameters"),
        ({"4.bias": torch.zeros(4)}, "has shape"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_by_name(weights, message):
    with pytest.raises(ValueError, match=message):
        defense("fedavg", tiny_model()).begin_round(weights)


def test_embedding_tables_are_marked():
    layout = guarded(*kinds.KINDS["token ids"]()).layout
    assert [slot.source for slot in layout.slots if slot.table] == ["0.weight"]
