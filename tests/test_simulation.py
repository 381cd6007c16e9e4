"""Runs, attacks and metrics."""

import pytest
import torch
from helpers import play_run as play
from helpers import same, summary, world_of

from fedsieve.simulation import catalog, warmup
from fedsieve.simulation.attacks.adversary import Adversary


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


@pytest.mark.parametrize("name", catalog.MODELS.serving("images"))
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 50, 42)])
def test_models_fit_any_image_size(name, shape):
    assert catalog.MODELS.load(name)(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


def test_resnet18_has_the_papers_size():
    assert sum(p.numel() for p in catalog.MODELS.load("resnet18")((3, 32, 32), 10).parameters()) == 2_797_610


@pytest.mark.parametrize(
    ("name", "size"),
    [("resnet34", 5_326_506), ("resnet18-full", 11_173_962), ("vgg16", 33_646_666), ("cnn-wide", 2_156_490)],
)
def test_the_other_models_have_their_published_sizes(name, size):
    with torch.device("meta"):
        assert sum(p.numel() for p in catalog.MODELS.load(name)((3, 32, 32), 10).parameters()) == size


OWN = """
from dataclasses import dataclass
from torch import nn
from fedsieve import stages
from fedsieve.simulation.attacks.methods.base import Method
from fedsieve.simulation.attacks.triggers.base import Trigger

class Viewing(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.conv, self.drop, self.head = nn.Conv2d(shape[0], 4, 3), nn.Dropout(0.1), nn.Linear(4 * 14 * 14, classes)
    def forward(self, images):
        return self.head(self.drop(self.conv(images).relu().view(len(images), -1)))

class Negative(Trigger):
    def apply(self, images):
        return 1 - images

@dataclass
class Loud(Method):
    weight: float = 1.0
    def loss(self, images, labels):
        return self.weight * super().loss(images, labels)

def recipe(share: float = 0.1):
    return [stages.RobustClip(), stages.TriggerBank(), stages.TrimmedMean(share)]
"""


def test_a_users_own_model_trigger_method_and_recipe_load_by_import_path(settings, tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    attack = {"trigger": "own_parts:Negative", "method": "own_parts:Loud", "style": "honest", "options": {"weight": 2}}
    world = world_of(settings, model={"name": "own_parts:Viewing"}, attack=attack)
    assert summary(world, "own_parts:recipe")["accuracy"] > 0.5
    with pytest.raises(ValueError, match="subclass of Trigger"):
        world_of(settings, attack={"trigger": "own_parts:recipe"})
    with pytest.raises(ValueError, match="did you mean 'weight'"):
        play(world_of(settings, attack=attack | {"options": {"wieght": 2}}))


def test_studies_measure_a_sequence_of_backdoors_and_the_broadcast(settings):
    attack = {"style": "honest", "epochs": 25, "stop": 1, "second": {"trigger": "pixel", "target": 1, "start": 2}}
    evaluation = {"studies": ["sequence", "broadcast"]}
    world = world_of(
        settings, model={"name": "bn-cnn"}, federation={"per_round": 1}, attack=attack, evaluation=evaluation
    )
    first, second = play(world)
    assert [record["updates"][0]["true_target"] for record in (first, second)] == [0, 1]
    assert first["studies"]["first_asr"] == first["studies"]["first_asr_own_statistics"] > 0.7
    assert second["studies"]["sent_accuracy"] == first["accuracy"]
