"""BackdoorIndicator."""

import pytest
import torch
from helpers import images, nudged, same, tiny_model
from torch import nn

from fedsieve import Defense, recipes

STRONG = {"size": 96, "epochs": 60, "lr": 0.02, "penalty": 0.01}
STATISTICS = ("1.running_mean", "1.running_var")


def planted(model, **options):
    guard = Defense(model, recipes.indicator(**STRONG | options), samples=images(100), ood=3 + images(96, 1), seed=0)
    return guard, guard.begin_round(model.state_dict())


def forgetful(sent):
    """A model that gives every probe image another label."""
    return sent | {name: sent[name].roll(1, 0) for name in ("4.weight", "4.bias")}


@pytest.mark.parametrize("restore", [True, False])
def test_planting_changes_weights_and_restores_statistics(restore):
    model = tiny_model()
    _, sent = planted(model, published=True, restore_statistics=restore)
    assert not torch.equal(sent["4.weight"], model.state_dict()["4.weight"])
    assert all(torch.equal(sent[name], model.state_dict()[name]) == restore for name in STATISTICS)


def test_inspection_swaps_the_statistics_in_and_rejects_models_that_keep_the_probe():
    model = tiny_model()
    guard, sent = planted(model, published=True)
    shifted = sent | {"1.running_mean": sent["1.running_mean"] + 50}
    verdicts = guard.finish_round({"kept": sent, "shifted": shifted, "forgot": forgetful(sent)}).verdicts
    assert verdicts["kept"].decision == "rejected"
    assert verdicts["shifted"].scores == verdicts["kept"].scores
    assert verdicts["forgot"].decision == "accepted"


def test_the_best_kept_label_is_the_suspected_target():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))  # no BatchNorm
    guard = Defense(model, recipes.indicator(size=60, epochs=1), samples=images(), seed=0)  # noise for a probe
    sent = guard.begin_round(model.state_dict())
    result = guard.finish_round({k: sent | {"1.bias": 1e3 * torch.eye(3)[k]} for k in range(3)})
    assert [(v.scores["indicator"], v.target_label) for v in result.verdicts.values()] == [(1, 0), (1, 1), (1, 2)]


def test_the_published_rule_adds_the_mean_delta_to_the_planted_model():
    guard, sent = planted(tiny_model(), published=True, epochs=1, lr=1e-3)
    update = nudged(sent, 0)
    torch.testing.assert_close(guard.finish_round({0: update, 1: update}).weights["4.weight"], update["4.weight"])


def test_by_default_planting_backs_off_and_says_so():
    def changed(weights):
        twin.load_state_dict(weights)
        return float((twin.eval()(images(100)).argmax(1) != model.eval()(images(100)).argmax(1)).float().mean())

    model, twin = tiny_model(), tiny_model()
    guard, sent = planted(model)
    assert changed(sent) <= 0.1 < changed(planted(model, published=True)[1])
    assert any("stopped early" in note for note in guard.finish_round({}).notes)


def test_the_penalty_holds_the_model_near():
    def gap(penalty):
        return float((planted(model, published=True, penalty=penalty)[1]["4.weight"] - model[4].weight.detach()).norm())

    model = tiny_model()
    assert gap(1.0) < gap(0.0) / 2


def test_clipping_before_inspection_limits_forgetting():
    def decision(clip):
        guard, sent = planted(model, published=True, clip=clip)
        return guard.finish_round({0: forgetful(sent), 1: forgetful(sent)}).verdicts[0].decision

    model = tiny_model()
    assert (decision(None), decision(0.01)) == ("accepted", "rejected")


def test_the_probe_follows_the_secret_seed():
    def sent(seed):
        stages = recipes.indicator(size=32, epochs=1, published=True)
        return Defense(model, stages, samples=images(), seed=seed).begin_round(model.state_dict())

    model = tiny_model()
    assert same(sent(1), sent(1))
    assert not same(sent(None), sent(None))
