"""The default recipe's limits on any one client's pull."""

import pytest
import torch
from helpers import cohort, defense, distance, images, nudged, play, tiny_model

from fedsieve import stages

CLIP = [stages.RobustClip(), stages.Mean()]


@pytest.mark.parametrize("name", ["default", CLIP])
def test_a_hundredfold_update_pulls_like_an_ordinary_one(name):
    model = tiny_model()
    start = model.state_dict()
    boosted = nudged(start, 3, size=0.3) | {"1.running_var": start["1.running_var"]}
    result = play(name, model, lambda updates: {**updates, "client-3": boosted})
    assert result.verdicts["client-3"].scores["clip"] == pytest.approx(0.01, rel=0.1)
    assert distance(result.weights, start, model) < 1.1 * distance(play("fedavg", model).weights, start, model)


def test_tampered_running_statistics_leave_predictions_alone():
    def tamper(updates):
        updates["client-0"]["1.running_mean"] += 1000
        updates["client-0"]["1.running_var"] *= 1e6
        return updates

    def predictions(name, change):
        model.load_state_dict(play(name, start, change).weights)
        return model.eval()(images(200)).argmax(dim=1)

    start, model = tiny_model(), tiny_model()
    clean = predictions("default", dict)
    assert (predictions("default", tamper) == clean).float().mean() > 0.98
    assert (predictions("fedavg", tamper) == clean).float().mean() < 0.8


def test_no_count_gives_one_client_the_model():
    model, counts = tiny_model(), {f"client-{number}": 10 for number in range(7)}
    greedy, double = (play("default", model, counts=counts | {"client-0": count}) for count in (1e12, 20))
    assert distance(greedy.weights, double.weights, model) == 0


def test_one_round_of_a_boosted_majority_cannot_raise_the_bound():
    model = tiny_model()
    guard = defense(CLIP, model)
    for number in range(2):
        guard.finish_round(cohort(guard.begin_round(model.state_dict()), seed=number))
    sent = guard.begin_round(model.state_dict())
    result = guard.finish_round({number: nudged(sent, number, size=0.15) for number in range(7)})
    assert all(verdict.scores["clip"] < 0.03 for verdict in result.verdicts.values())


def test_an_idle_majority_does_not_cut_the_others():
    model = tiny_model()
    result = play(CLIP, model, lambda updates: updates | dict.fromkeys(range(9), model.state_dict()))
    assert result.verdicts["client-0"].scores["clip"] == 1


def test_idle_rounds_do_not_freeze_the_model():
    model = tiny_model()
    guard = defense(CLIP, model)
    for _ in range(3):
        guard.finish_round(dict.fromkeys("abc", guard.begin_round(model.state_dict())))
    result = guard.finish_round(cohort(guard.begin_round(model.state_dict())))
    torch.testing.assert_close(result.weights["4.weight"], play("fedavg", model).weights["4.weight"])


def test_two_active_clients_count_among_eight_idle_ones():
    model = tiny_model()

    def mostly_idle(updates):
        return dict(list(updates.items())[:2]) | dict.fromkeys(range(8), model.state_dict())

    torch.testing.assert_close(play("default", model, mostly_idle).weights, play("fedavg", model, mostly_idle).weights)


@pytest.mark.parametrize("value", [0.5, 1e4])
@pytest.mark.parametrize("size", [2, 7])
def test_a_buffer_that_honest_clients_leave_alone_does_not_move(size, value):
    model = tiny_model()
    model.register_buffer("std", torch.full((1, 3, 1, 1), 0.3))
    guard = defense("default", model)
    for number in range(4):
        sent = guard.begin_round(model.state_dict())
        updates = {client: update | {"std": sent["std"]} for client, update in cohort(sent, size, number).items()}
        updates["client-0"]["std"] = torch.full_like(model.std, value)
        assert torch.equal(guard.finish_round(updates).weights["std"], model.std)


def test_only_fedavg_trusts_a_count_without_limit(recipe):
    model, counts = tiny_model(), {f"client-{number}": 10 for number in range(7)}
    greedy, double = (play(recipe, model, counts=counts | {"client-3": count}) for count in (1e12, 20))
    assert (distance(greedy.weights, double.weights, model) == 0) == (recipe != "fedavg")
