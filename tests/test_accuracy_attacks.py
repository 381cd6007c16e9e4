"""Attacks on accuracy: a worked example of each, and the harm that it does."""

import pytest
import torch
from helpers import distance, play_run, same, scenario_of, summary, world_of

from fedsieve.simulation import catalog
from fedsieve.simulation.attacks.adversary import Adversary
from fedsieve.simulation.attacks.methods.accuracy.forgeries import alie_z
from fedsieve.simulation.attacks.methods.base import Plot
from fedsieve.simulation.run import Run

# Their mean is (2, 1), their deviations are 2 and √3, and the farthest two are 4 apart.
HONEST = torch.tensor([[0.0, 0], [4, 0], [2, 3]])
ONE_CLASS = {"method": "label-flip", "target": 2, "options": {"source": 1}}


def method(settings, name, target=0, **options):
    world = world_of(settings, federation={"clients": 10, "per_round": 10}, attack={"method": name, "target": target})
    plot, kind = Plot(world.scenario, 1, 4, 0.25, {}), catalog.METHODS.load(name)
    return kind(world.trainer, world.initial, world.job(0, 1), world.new_triggers()[0], plot, 0, **options)


def test_label_flipping_mirrors_all_labels_or_moves_one_class(settings):
    images, labels = torch.rand(4, 3, 16, 16), torch.arange(4)
    for options, expected in (({}, [3, 2, 1, 0]), ({"source": 1, "target": 2}, [0, 2, 2, 3])):
        shown, given = method(settings, "label-flip", **options).poisoned(images, labels)
        assert torch.equal(shown, images)
        assert given.tolist() == expected


def test_sign_flipping_reverses_the_clients_own_update_but_not_its_statistics(settings):
    world = world_of(settings, model={"name": "bn-cnn"}, attack={"method": "sign-flip", "options": {"scale": 3}})
    sent, parameters = world.initial, dict(world.trainer.model.named_parameters())
    (upload,) = Adversary(world, world.scenario.attack).uploads(sent, [5], 1)
    own = world.trainer.fit(sent, world.job(5, 1))
    expected = own | {name: sent[name] - 3 * (own[name] - sent[name]) for name in parameters}
    torch.testing.assert_close(upload.weights, expected)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ipm", {"epsilon": 0.5}, [-1, -0.5]),
        ("alie", {"z": 1.5}, [-1, 1 - 1.5 * 3**0.5]),
        # Four of ten need two supporters, and a fifth of a normal distribution lies beyond 0.8416.
        ("alie", {}, [2 - 0.8416 * 2, 1 - 0.8416 * 3**0.5]),
    ],
)
def test_forged_updates_of_a_worked_example(settings, name, options, expected):
    assert method(settings, name, **options).forged(HONEST).tolist() == pytest.approx(expected, abs=1e-3)


def test_alies_z_grows_with_the_attackers_and_stays_finite():
    assert [alie_z(10, attackers) for attackers in (1, 2, 5, 10)] == pytest.approx([0, 0.253, 1.282, 1.282], abs=1e-3)
    assert alie_z(1, 1) == 0


@pytest.mark.parametrize(
    ("perturbation", "direction"), [("std", [-2, -(3**0.5)]), ("unit", [-2, -1]), ("sign", [-1, -1])]
)
def test_min_max_goes_along_its_perturbation_up_to_the_honest_diameter(settings, perturbation, direction):
    forged = method(settings, "min-max", perturbation=perturbation).forged(HONEST)
    steps = (forged - HONEST.mean(dim=0)) / torch.tensor(direction)
    assert steps[0] == pytest.approx(steps[1])
    assert steps[0] > 0
    assert (HONEST - forged).norm(dim=1).max() == pytest.approx(4)


def test_noise_has_its_length_and_differs_between_attackers(settings):
    attack = {"method": "noise", "per_round": 2, "options": {"length": 3}}
    world = world_of(settings, federation={"per_round": 5}, attack=attack)
    uploads = Run(world, "fedavg").uploads(world.initial, 1)
    lengths = [distance(upload.weights, world.initial, world.trainer.model) for upload in uploads]
    assert lengths[:2] == pytest.approx([3 * sorted(lengths[2:])[1]] * 2, rel=1e-4)
    assert not same(uploads[0].weights, uploads[1].weights)


def test_a_forgery_rests_on_the_honest_uploads_and_leaves_them_alone(settings):
    attack = {"method": "ipm", "options": {"epsilon": 2}}
    world, plain = (world_of(settings, model={"name": "bn-cnn"}, **own) for own in ({"attack": attack}, {}))
    (forged, *honest), (_, *undisturbed) = (
        [upload.weights for upload in Run(one, "fedavg").uploads(one.initial, 1)] for one in (world, plain)
    )
    assert all(map(same, honest, undisturbed))
    for name, tensor in world.trainer.model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            mean, sent = torch.stack([weights[name] for weights in honest]).mean(dim=0), world.initial[name]
            torch.testing.assert_close(forged[name], sent - 2 * (mean - sent) if tensor.requires_grad else mean)


@pytest.mark.parametrize("attackers", [1, 4])
@pytest.mark.parametrize("name", catalog.ON_ACCURACY)
def test_each_passes_the_gate_is_dropped_by_the_oracle_and_has_no_backdoor(settings, name, attackers):
    studies = {"studies": list(catalog.STUDIES.entries)}
    attack = {"method": name, "per_round": attackers}
    world = world_of(settings, rounds=1, model={"name": "bn-cnn"}, attack=attack, evaluation=studies)
    plain, oracle = summary(world), summary(world, "oracle")
    assert (plain["tpr"], oracle["tpr"], plain["poisoned"]) == (0, 1, attackers)
    assert [plain[key] for key in ("asr", "ba", "peak_asr", "target_rate", "flipped_accuracy")] == [None] * 5
    assert list(Run(world, "fedavg").pictures()) == ["example/0/0"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("label-flip", {}),
        ("sign-flip", {}),
        ("noise", {"length": 100}),
        ("alie", {"z": 1.5}),
        ("ipm", {}),
        ("min-max", {}),
        ("min-max", {"perturbation": "sign"}),
    ],
    ids=str,
)
def test_each_lowers_undefended_accuracy(name, options):
    settings = {"rounds": 4, "data": {"train_images": 2000, "test_images": 300, "size": 14}, "model": {"name": "mlp"}}
    settings |= {"federation": {"clients": 10, "per_round": 10}, "training": {"batch_size": 32}, "precision": "float32"}
    world = world_of(settings, attack={"method": name, "per_round": 4, "options": options})
    assert summary(world)["accuracy"] < summary(world, "oracle")["accuracy"] - 0.05


def test_flipping_one_class_is_measured_on_that_class_also_under_the_oracle(settings):
    world = world_of(settings, rounds=3, attack=ONE_CLASS | {"per_round": 3, "epochs": 8})
    plain, oracle = summary(world), summary(world, "oracle")
    assert (plain["asr"], plain["flipped_accuracy"], plain["accuracy"], plain["ba"]) == (1, 0, 0.75, None)
    assert (oracle["asr"], oracle["flipped_accuracy"]) == (0, 1)
    assert play_run(world)[0]["updates"][0]["true_target"] == 2


def test_the_style_is_honest_unless_set_and_survives_a_saved_configuration(settings):
    for given, style in (({}, "honest"), ({"Style": "balanced"}, "balanced")):
        scenario = scenario_of(settings, attack={"Method": "ALIE", **given})
        assert scenario.attack.style == scenario_of(scenario.model_dump(mode="json")).attack.style == style


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (ONE_CLASS | {"target": 1}, "are both 1"),
        (ONE_CLASS | {"options": {"source": 4}}, "labels are 0 to 3"),
        ({"method": "sign-flip", "options": {"scale": 0}}, "options.scale: .*greater than 0"),
        ({"method": "alie", "options": {"z": float("inf")}}, "options.z: .*finite"),
        ({"method": "min-max", "options": {"perturbation": "up"}}, "'std', 'unit' or 'sign'"),
        ({"method": "ipm", "trigger": "pixel"}, "takes no trigger"),
        ({"method": "label-flip", "poison": 0.5}, "takes no poison"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, attack, message):
    with pytest.raises(ValueError, match=message):
        Run(world_of(settings, attack=attack), "oracle")
