"""The detectors on real images, in closed loop."""

import numpy as np
import pytest
import torch

from fedsieve import Defense, recipes
from fedsieve.simulation import config, metrics, warmup
from fedsieve.simulation.attacks.adversary import Adversary
from fedsieve.simulation.run import Run
from fedsieve.simulation.world import World

TARGET = 1
SCENARIO = {
    "seed": 7,
    "model": {"name": "bn-cnn"},
    "data": {"train_images": 4000, "test_images": 400},
    "federation": {"clients": 40, "alpha": 1.0},
    "training": {"epochs": 1, "batch_size": 16, "lr": 0.02},
    "warmup": {"epochs": 2},
    "attack": {"trigger": "patch", "target": TARGET, "style": "honest", "epochs": 5, "poison": 0.4},
    "precision": "float32",
}


def warmed(cache, **settings):
    torch.set_num_threads(1)  # the same sums in any order of tests
    world = World(config.parse(config.Scenario, SCENARIO | settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIEVE_CACHE", str(cache))
        world.start = warmup.starting_weights(world)
    return world


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return warmed(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def three_classes(world, tmp_path):
    some = world.data.train[world.data.train.labels < 3]
    np.savez(tmp_path / "three.npz", x_train=some.pixels, y_train=some.labels)
    return warmed(tmp_path, data={"source": str(tmp_path / "three.npz")}, federation={"clients": 10, "alpha": 1.0})


def results(world, recipe, attackers_by_round, size=10, name=str, seed=0, **attack):
    """Each round's result, with the ASR and accuracy after it. The first clients of a cohort attack."""
    adversary, weights = Adversary(world, world.scenario.attack.model_copy(update=attack)), world.start
    defense = Defense(world.trainer.model, recipe, **world.server_images(), seed=seed)
    for number, attackers in enumerate(attackers_by_round, 1):
        sent = defense.begin_round(weights)
        cohort = world.cohort(number)[:size]
        uploads = [upload.weights for upload in adversary.uploads(sent, cohort[:attackers], number)]
        uploads += [world.trainer.fit(sent, world.job(client, number)) for client in cohort[attackers:]]
        updates = {name(place): weights for place, weights in enumerate(uploads)}
        result = defense.finish_round(updates)
        weights = result.weights
        defense.save("state")  # so that all that a detection leaves behind must survive a restart
        defense.load("state")
        yield result, metrics.evaluate(world, weights, adversary.triggers)


def flagged(result):
    return [client for client, verdict in result.verdicts.items() if verdict.decision != "accepted"]


def in_the_corner(trigger):
    return trigger[:, -7:, -7:].square().sum() > 0.6 * trigger.square().sum()


def test_undefended_the_attack_works(world):
    *_, (_, measures) = results(world, "fedavg", [3, 3, 3, 3])
    assert measures["asr"] > 0.5


def test_the_default_calibrates_then_rejects_attackers_and_shows_their_trigger(world):
    played = list(results(world, "default", [0, 0, 0, 3, 3]))
    assert [result.calibrating for result, _ in played] == [True, True, False, False, False]
    assert [flagged(result) for result, _ in played] == [[], [], [], ["0", "1", "2"], ["0", "1", "2"]]
    result, measures = played[-1]
    verdict = result.verdicts["0"]
    assert (verdict.target_label, verdict.trigger.shape) == (TARGET, (1, 28, 28))
    assert in_the_corner(verdict.trigger)
    assert f"label {TARGET}" in verdict.reason
    assert measures["asr"] < 0.05


def test_the_default_sees_past_a_majority_from_the_first_round(world):
    played = list(results(world, "default", [6, 6, 6, 6]))
    assert [flagged(result) for result, _ in played] == [list("012345")] * 4
    assert played[-1][1]["asr"] < 0.2


def test_the_default_sees_past_a_majority_in_training_from_scratch_and_leaves_none_of_it_in():
    settings = {
        "rounds": 4,
        "data": {"test_images": 200},
        "federation": {"clients": 60, "alpha": 1.0},
        "training": {"batch_size": 32, "lr": 0.03},
        "attack": {"style": "honest", "poison": 0.4, "per_round": 6, "target": 2},
        "precision": "float32",
    }
    rounds = list(Run(World(config.parse(config.Scenario, settings)), "default").rounds())
    summary = metrics.summarise(rounds, 1)
    assert summary["tpr"] >= 0.9
    assert summary["fpr"] <= 0.15
    assert all(u["undone"] or u["decision"] != "accepted" for u in metrics.fates(rounds) if u["role"] == "poisoned")


def test_colluders_who_dwell_on_classes_of_their_own_are_caught_with_their_target():
    settings = {
        "seed": 6,
        "rounds": 5,
        "data": {"train_images": 3000, "test_images": 200},
        "federation": {"clients": 10, "alpha": 1.0},
        "training": {"batch_size": 32, "lr": 0.03},
        "attack": {"style": "honest", "per_round": 5, "start": 4, "target": 2, "own_classes": [7, 8, 9]},
        "precision": "float32",
    }
    summary = metrics.summarise(list(Run(World(config.parse(config.Scenario, settings)), "default").rounds()), 1)
    assert summary["tpr"] >= 0.5
    assert summary["target_rate"] >= 0.8


def test_the_defaults_scores_do_not_depend_on_ids(world):
    plain, _ = next(results(world, "default", [2]))
    renamed, _ = next(results(world, "default", [2], name=lambda place: 2**64 - 1 - place))
    assert list(plain.verdicts.values()) == list(renamed.verdicts.values())[::-1]


def test_detrigger_finds_the_patch_and_prunes_it_out(world):
    *_, (result, measures) = results(world, "detrigger", [2, 2, 2], size=6)
    assert flagged(result) == ["0", "1"]
    verdict = result.verdicts["0"]
    assert (verdict.decision, verdict.target_label) == ("repaired", TARGET)
    assert in_the_corner(verdict.trigger)
    assert measures["asr"] < 0.1
    assert measures["accuracy"] > 0.65


def test_detrigger_can_zero_weights_as_the_paper_does(world):
    (kept, _), (zeroed, _) = (next(results(world, recipes.detrigger(to_zero=z), [1], size=3)) for z in (False, True))
    assert flagged(zeroed) == flagged(kept) == ["0"]
    assert not torch.equal(kept.weights["0.weight"], zeroed.weights["0.weight"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["world", "three_classes"])
def test_a_patch_is_caught_even_in_a_first_cohort_of_five(task, seed, request):
    world = request.getfixturevalue(task)
    result, measures = next(results(world, "default", [2], size=5, seed=seed, style="balanced", epochs=10))
    assert flagged(result) == ["0", "1"]
    assert result.verdicts["0"].target_label == TARGET
    assert in_the_corner(result.verdicts["0"].trigger)
    assert measures["asr"] < 0.05
