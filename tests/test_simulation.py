"""Runs, attacks and metrics."""

import pytest
import torch
from helpers import distance, same

from fedsieve.simulation import catalog, config, metrics, warmup
from fedsieve.simulation.attacks.adversary import Adversary
from fedsieve.simulation.run import Run
from fedsieve.simulation.world import World


def world_of(settings, **changes):
    merged = {
        key: settings.get(key, {}) | value if isinstance(value, dict) else value for key, value in changes.items()
    }
    return World(config.parse(config.Scenario, settings | merged))


def play(world, defense="fedavg"):
    return list(Run(world, defense).rounds())


def summary(world, defense="fedavg"):
    return metrics.summarise(play(world, defense), 1)


def test_a_perfect_clean_model_has_no_asr_and_a_run_without_attackers_no_tpr(settings):
    world = world_of(settings, warmup={"epochs": 3}, attack={"trigger": "pixel", "control": True, "epochs": 1})
    result = summary(world)
    assert (result["accuracy"], result["asr"], result["ba"]) == (1, 0, 0.25)
    assert (result["tpr"], result["fpr"], result["control_rate"]) == (None, 0, 0)


def test_the_oracle_drops_exactly_the_poisoned_updates(settings):
    world = world_of(settings, rounds=4, attack={"per_round": 3, "style": "honest", "epochs": 15})
    undefended, oracle = summary(world), summary(world, "oracle")
    assert undefended["asr"] > 0.8
    assert (oracle["asr"], oracle["tpr"], oracle["fpr"]) == (0, 1, 0)


def test_every_defence_sees_the_same_clients_and_batches(settings, monkeypatch):
    def batches(defense):
        world, seen = world_of(settings, data={"augment": "crop-flip"}, attack={"style": "honest"}), []
        loss = world.trainer.cross_entropy
        monkeypatch.setattr(world.trainer, "cross_entropy", lambda x, y: seen.append(float(x.sum())) or loss(x, y))
        return seen, [update["client"] for record in play(world, defense) for update in record["updates"]]

    plain = batches("fedavg")
    assert plain[0]
    assert batches("detrigger") == plain


def test_attackers_keep_to_their_window_and_change_ids(settings):
    rounds = play(world_of(settings, rounds=4, attack={"per_round": 2, "start": 2, "stop": 3, "style": "honest"}))
    attackers = [[u["client"] for u in record["updates"] if u["role"] == "poisoned"] for record in rounds]
    assert list(map(len, attackers)) == [0, 2, 2, 0]
    assert len({*attackers[1], *attackers[2]}) == 4


def test_the_servers_the_clients_and_the_test_images_are_disjoint(settings):
    def pictures(images):
        return {image.numpy().tobytes() for image in images.pixels}

    world = world_of(settings, attack={})
    parts = [pictures(images) for images in (world.samples, world.test, *world.shards)]
    assert len(set().union(*parts)) == sum(map(len, parts)) == 480
    poisoning = Adversary(world, world.scenario.attack).job(0, 1).images
    assert not pictures(poisoning) & (parts[0] | parts[1])


def test_classes_can_be_kept_for_one_client_or_for_attackers(settings):
    world = world_of(settings, federation={"sole_class": 1}, attack={"own_classes": [3], "style": "honest"})
    assert [client for client, shard in enumerate(world.shards) if 1 in shard.labels] == [0]
    assert not any(3 in shard.labels for shard in world.shards)
    assert 3 in Adversary(world, world.scenario.attack).job(2, 1).images.labels


def test_honest_clients_can_differ_in_cameras_and_habits(settings):
    plain, odd = world_of(settings), world_of(settings, federation={"shift": "tint", "shifted": 0.25, "varied": True})
    changed = [not torch.equal(a.pixels, b.pixels) for a, b in zip(plain.shards, odd.shards, strict=True)]
    assert changed == [True] * 2 + [False] * 6
    assert len({odd.job(client, 1).settings.lr for client in range(8)}) == 8


@pytest.mark.parametrize("kind", [{"epochs": 1}, {"rounds": 2}])
def test_a_warm_up_is_cached_until_its_data_changes(settings, kind, monkeypatch):
    world = world_of(settings, warmup=kind)
    first = warmup.starting_weights(world)
    assert not same(first, world.initial)
    monkeypatch.setattr(world.trainer, "fit", None)
    assert same(warmup.starting_weights(world), first)
    world.pool.pixels[0] += 1
    with pytest.raises(TypeError):
        warmup.starting_weights(world)


@pytest.mark.parametrize("name", catalog.MODELS.entries)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 50, 42)])
def test_models_fit_any_image_size(name, shape):
    assert catalog.MODELS.load(name)(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


def test_resnet18_has_the_papers_size():
    assert sum(p.numel() for p in catalog.MODELS.load("resnet18")((3, 32, 32), 10).parameters()) == 2_797_610


@pytest.mark.parametrize(("name", "pixels"), [("pixel", 5), ("patch", 4), ("blend", 256), ("filter", 256)])
def test_triggers_change_their_pixels_only(settings, name, pixels):
    trigger, grey = world_of(settings, attack={"trigger": name}).new_triggers()[0], torch.full((2, 3, 16, 16), 0.5)
    assert (trigger.apply(grey) != 0.5).any(dim=1).sum() == 2 * pixels
    assert (grey == 0.5).all()


@pytest.mark.parametrize(
    "attack",
    [
        *({"trigger": name} for name in ("pixel", "blend", "warp", "filter", "a3fl", "mirage", "iba")),
        *({"method": name} for name in catalog.METHODS.entries),
    ],
    ids=str,
)
def test_each_attack_plants_its_backdoor(settings, attack):
    attack = {"style": "honest", "epochs": 25, "poison": 0.3, **attack}
    world = world_of(settings, rounds=1, model={"name": "bn-cnn"}, federation={"per_round": 1}, attack=attack)
    result = summary(world)
    assert result["asr"] > 0.7
    assert result["accuracy"] > 0.7


def test_picture_triggers_check_their_images(settings, arrays):
    with pytest.raises(ValueError, match="CIFAR-10"):
        world_of(settings, attack={"trigger": "semantic"})
    world = world_of(settings, attack={"trigger": "edge-case", "images": "fashion-mini"})
    trigger = world.new_triggers()[0]
    assert trigger.apply(torch.zeros(5, 3, 16, 16)).any()
    assert trigger.test_set(world.test)[0].shape[1:] == (3, 16, 16)


def test_a_boost_scales_the_update(settings):
    def length(boost):
        world = world_of(settings, attack={"style": "honest", "boost": boost})
        adversary = Adversary(world, world.scenario.attack)
        return distance(adversary.upload(world.initial, adversary.job(0, 1), 0), world.initial, world.trainer.model)

    assert length(10) == pytest.approx(10 * length(1), rel=1e-3)
