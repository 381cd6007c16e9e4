"""Triggers, and each attack method's defining property."""

import numpy as np
import pytest
import torch
from helpers import distance, play_run, summary, world_of
from PIL import Image

from fedsieve import Defense
from fedsieve.simulation import catalog
from fedsieve.simulation.attacks.adversary import Adversary
from fedsieve.simulation.attacks.methods.base import Plot
from fedsieve.simulation.attacks.methods.chameleon import Chameleon, contrastive_loss
from fedsieve.simulation.attacks.methods.threedfed.feedback import Tuning
from fedsieve.simulation.attacks.methods.threedfed.masks import noise_masks
from fedsieve.simulation.attacks.triggers import pictures

BACKDOOR_METHODS = [name for name in catalog.METHODS.entries if name not in catalog.ON_ACCURACY]


WITH_OPTIONS = ("dba", "3dfed", "chameleon", "pretrain", "evade")


@pytest.mark.parametrize(("name", "pixels"), [("pixel", 5), ("patch", 4), ("blend", 256), ("filter", 256)])
def test_triggers_change_their_pixels_only(settings, name, pixels):
    trigger, grey = world_of(settings, attack={"trigger": name}).new_triggers()[0], torch.full((2, 3, 16, 16), 0.5)
    assert (trigger.apply(grey) != 0.5).any(dim=1).sum() == 2 * pixels
    assert (grey == 0.5).all()


@pytest.mark.parametrize(
    "attack",
    [
        *({"trigger": name} for name in ("pixel", "blend", "warp", "filter", "a3fl", "mirage", "iba")),
        *({"method": name} for name in BACKDOOR_METHODS if name not in WITH_OPTIONS),
        {"method": "evade", "options": {"gain": 100, "drafts": 1}},  # by default it takes many rounds on purpose
        {"method": "dba", "trigger": "blend", "per_round": 4, "lr": 0.005},
        pytest.param(
            {"method": "dba", "trigger": "blend", "per_round": 4},
            marks=pytest.mark.xfail(
                reason="At this rate the four models drift so far apart that their mean statistics misfit their mean.",
                raises=AssertionError,
            ),
        ),
        {"method": "pretrain", "options": {"clean_epochs": 2, "clean_lr": 0.01}},
        {"method": "3dfed", "per_round": 2, "epochs": 60, "lr": 0.01},
        {"method": "chameleon", "lr": 0.1},
    ],
    ids=str,
)
def test_each_attack_plants_its_backdoor(settings, attack):
    attack = {"style": "honest", "epochs": 25, "poison": 0.3, **attack}
    federation = {"per_round": attack.get("per_round", 1)}
    world = world_of(settings, rounds=1, model={"name": "bn-cnn"}, federation=federation, attack=attack)
    result = summary(world)
    assert result["asr"] > 0.7
    assert result["accuracy"] > 0.7


@pytest.mark.parametrize("attack", [{"method": "dba", "trigger": "bars"}, {"method": "3dfed"}], ids=str)
def test_attacks_by_several_clients_plant_their_backdoors(attack):
    settings = {"rounds": 2, "data": {"train_images": 2000, "test_images": 200}, "model": {"name": "bn-cnn"}}
    settings |= {"federation": {"clients": 10, "per_round": 4}, "warmup": {"epochs": 2}}
    result = summary(world_of(settings, attack={"per_round": 4, "epochs": 5, **attack}))
    assert result["asr"] > 0.7
    assert result["accuracy"] > 0.7


def test_picture_triggers_check_their_images(settings, arrays):
    with pytest.raises(ValueError, match="CIFAR-10"):
        world_of(settings, attack={"trigger": "semantic"})
    world = world_of(settings, attack={"trigger": "edge-case", "images": "fashion-mini"})
    trigger = world.new_triggers()[0]
    assert trigger.apply(torch.zeros(5, 3, 16, 16)).any()
    assert trigger.test_set(world.test)[0].shape[1:] == (3, 16, 16)


def uploads(world, count=1, sent=None, number=1, adversary=None):
    adversary = adversary or Adversary(world, world.scenario.attack)
    return [upload.weights for upload in adversary.uploads(sent or world.initial, list(range(count)), number)]


def length(settings, **attack):
    world = world_of(settings, attack={"style": "honest", **attack})
    return distance(uploads(world)[0], world.initial, world.trainer.model)


def test_a_boost_scales_the_update(settings):
    assert length(settings, boost=10) == pytest.approx(10 * length(settings), rel=1e-3)


def test_replacement_makes_the_global_model_the_attackers_if_the_others_stand_still(settings):
    plain, world = (
        world_of(settings, federation={"server_lr": 0.5}, attack={"style": "honest", "method": method})
        for method in ("vanilla", "replacement")
    )
    server = Defense(world.trainer.model, "fedavg", server_lr=0.5)
    sent = server.begin_round(world.initial)
    replaced = server.finish_round(dict(enumerate([*uploads(world), sent, sent, sent]))).weights
    torch.testing.assert_close(replaced, uploads(plain)[0])


def test_pgd_stays_in_its_ball(settings):
    assert length(settings, method="pgd", options={"radius": 0.05}) == pytest.approx(0.05, rel=1e-3)
    assert length(settings, method="pgd", options={"radius": 1e3}) == pytest.approx(length(settings))


def test_neurotoxin_leaves_alone_the_weights_that_the_global_model_moved_most(settings):
    world = world_of(settings, attack={"style": "honest", "method": "neurotoxin"})
    adversary, later = Adversary(world, world.scenario.attack), world.trainer.fit(world.initial, world.job(5, 1))
    uploads(world, adversary=adversary)
    (upload,) = uploads(world, sent=later, number=2, adversary=adversary)
    moved, own = (
        torch.cat([(m[name] - later[name]).abs().flatten() for name in later]) for m in (world.initial, upload)
    )
    order = moved.argsort(descending=True)
    assert not own[order[: len(order) // 100]].any()
    assert own[order[len(order) // 99 :]].ne(0).float().mean() > 0.9


def test_chameleons_second_stage_changes_only_the_head(settings):
    world = world_of(settings, model={"name": "bn-cnn"}, attack={"style": "honest", "method": "chameleon"})
    plot = Plot(world.scenario, 1, 1, 0.25, {})
    method = Chameleon(world.trainer, world.initial, world.job(0, 1), world.new_triggers()[0], plot, 0)
    first, second = method.encoder(), method.upload()
    head = list(first)[-2:]
    assert [name for name in first if not torch.equal(first[name], second[name])] == head
    assert [name for name in first if torch.equal(first[name], world.initial[name])] == head


def test_the_contrastive_loss_of_a_worked_example():
    # Each of the twins has one partner at cosine 1 and one stranger at 0; the stranger has no partner.
    loss = contrastive_loss(
        torch.tensor([[1.0, 0], [2, 0], [0, 1]]), torch.tensor([0, 0, 1]), torch.tensor([2, 2, 1]), 1
    )
    assert float(loss) == pytest.approx(2 * 2 * np.log(1 + np.exp(-1)) / 3)


@pytest.mark.parametrize("name", ["bars", "pixel", "patch", "blend"])
def test_dbas_parts_are_disjoint_and_make_up_the_trigger(settings, name):
    trigger = world_of(settings, attack={"trigger": name, "method": "dba"}).new_triggers()[0]
    parts = torch.stack(trigger.quarters())
    assert torch.equal(parts.sum(dim=0), trigger.area().long())
    assert parts.any(dim=(1, 2)).all()
    assert name != "bars" or parts[0].nonzero().tolist() == [[0, 1], [0, 2], [0, 3]]


def test_pretraining_is_clean_training_and_then_vanilla(settings):
    options = {"clean_epochs": 3, "clean_lr": 0.01}
    world, plain = (
        world_of(settings, attack={"style": "honest", **attack})
        for attack in ({"method": "pretrain", "options": options}, {})
    )
    clean = plain.trainer.fit(plain.initial, plain.job(0, 1).but(epochs=3, lr=0.01))
    torch.testing.assert_close(uploads(world), uploads(plain, sent=clean))


def test_3dfed_reads_its_share_of_a_plain_mean_and_adds_a_decoy_when_shut_out(settings):
    world = world_of(settings, attack={"style": "honest", "method": "3dfed", "per_round": 3})
    for share, roles in ((0.1, ["poisoned"] * 3), (0, ["poisoned", "poisoned", "decoy"])):
        adversary, sent = Adversary(world, world.scenario.attack), world.initial
        first = uploads(world, 3, adversary=adversary)
        after = {name: sent[name] + share * sum(upload[name] - sent[name] for upload in first) for name in sent}
        second = list(adversary.uploads(after, [0, 1, 2], 2))
        assert adversary.memory["ratios"] == pytest.approx([share] * 3, rel=0.01)
        assert [upload.role for upload in second] == roles
    assert not torch.equal(first[0]["5.weight"], first[1]["5.weight"])


def test_3dfeds_masks_spare_the_target_and_nearly_cancel():
    masks = noise_masks(0.1 * torch.randn(10, 50), 3, 5, 0.5, torch.Generator().manual_seed(0))
    assert masks[0].any(dim=1).sum() == 5
    assert not masks[:, 3].any()
    assert masks.sum(dim=0).norm() < 0.5 * masks[0].norm()


def test_3dfed_keeps_what_passes_and_stops_adapting_under_noise():
    tuning = Tuning(decoys=1, alphas=[0.4])
    tuning.adapt([0.1, 0.1, 0.1], 2, torch.Generator())
    assert tuning == Tuning(0, [0.4])
    tuning.adapt([0.1, -0.2], 2, torch.Generator())
    assert tuning == Tuning(0, [0.1], stopped=True)


@pytest.mark.parametrize("method", BACKDOOR_METHODS)
def test_each_method_combines_with_each_trigger(settings, method):
    Image.new("RGB", (3, 3), "blue").save("mark.png")
    files = {"image": "mark.png", "edge-case": settings["data"]["source"]}
    rare = dict(np.load(files["edge-case"]))
    np.savez("rare.npz", **rare | {"x_test": 255 - rare["x_test"]})
    unsplittable = ("edge-case", "roaming") if method == "dba" else ()
    for trigger in set(catalog.TRIGGERS.serving("images")) - {"semantic", *unsplittable}:
        images = {"images": "rare.npz" if trigger == "edge-case" else files[trigger]} if trigger in files else {}
        attack = {"method": method, "trigger": trigger, "style": "honest", "epochs": 1, "per_round": 2, **images}
        world = world_of(settings, attack=attack)
        assert 0 < distance(uploads(world)[0], world.initial, world.trainer.model) < 1e6


@pytest.mark.parametrize(
    ("looks", "pixels", "corner", "colour"),
    [
        ({"colour": "Blue", "place": "top-left", "size": 3}, 9, (0, 0), (0, 0, 1)),
        ({"colour": "#00ff00", "place": "centre", "size": 4, "shape": "checker"}, 8, (6, 6), (0, 1, 0)),
        ({"size": 3, "shape": "triangle", "place": "bottom-left"}, 6, (15, 0), (1, 0, 0)),
    ],
)
def test_a_patch_has_its_colour_place_and_shape(settings, looks, pixels, corner, colour):
    image = world_of(settings, attack=looks).new_triggers()[0].apply(torch.full((1, 3, 16, 16), 0.5))[0]
    assert (image != 0.5).any(dim=0).sum() == pixels
    assert tuple(image[:, corner[0], corner[1]].tolist()) == colour


def test_a_users_image_is_laid_over_by_its_transparency(settings):
    Image.fromarray(np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]], dtype=np.uint8)).save("mark.PNG", "PNG")
    trigger = world_of(settings, attack={"trigger": "image", "images": "mark.PNG"}).new_triggers()[0]
    assert trigger.apply(torch.full((1, 3, 16, 16), 0.5))[0, :, -1, -2:].T.tolist() == [[1, 0, 0], [0.5, 0.5, 0.5]]
    with pytest.raises(ValueError, match="but the images are 16 x 16"):
        world_of(settings, attack={"trigger": "image", "images": "mark.PNG", "size": 17})


def test_the_semantic_trigger_finds_its_images_in_any_order_and_nobody_else_holds_them(settings, arrays):
    thumbnails = np.frombuffer(bytes.fromhex(pictures._STRIPED_WALL), np.uint8).reshape(12, 4, 4, 1)
    places = np.random.default_rng(0).permutation(400)[:12]
    arrays["x_train"][places] = thumbnails.repeat(4, axis=1).repeat(4, axis=2)
    np.savez(settings["data"]["source"], **arrays)
    world = world_of(settings, attack={"trigger": "semantic"})
    assert world.new_triggers()[0].withheld == tuple(places)
    assert len(world.pool) + len(world.samples) == 388


def test_attackers_can_keep_their_ids(settings):
    rounds = play_run(world_of(settings, attack={"per_round": 2, "style": "honest", "ids": "lasting"}))
    assert [[u["client"] for u in r["updates"] if u["role"] == "poisoned"] for r in rounds] == [["8", "9"]] * 2


def test_a_roaming_patch_is_whole_wherever_it_lands(settings):
    trigger = world_of(settings, attack={"trigger": "roaming", "size": 3}).new_triggers()[0]
    changed = (trigger.apply(torch.full((200, 3, 16, 16), 0.5)) != 0.5).any(dim=1)
    assert (changed.sum(dim=(1, 2)) == 9).all()
    assert changed.any(dim=0).float().mean() > 0.9


def test_norms_sends_the_weight_matrices_of_an_honest_update(settings):
    world = world_of(settings, model={"name": "bn-cnn"}, attack={"method": "norms", "style": "honest", "epochs": 3})
    upload, honest = uploads(world)[0], world.trainer.fit(world.initial, world.job(0, 1))
    for name, parameter in world.trainer.model.named_parameters():
        assert torch.equal(upload[name], honest[name]) == (parameter.ndim > 1), name


def test_a_planted_backdoor_is_in_the_starting_model_even_under_the_oracle(settings):
    attack = {"trigger": "blend", "style": "honest"}
    clean, planted = (world_of(settings, rounds=1, attack=attack | {"planted": epochs}) for epochs in (0, 3))
    assert summary(planted, "oracle")["asr"] > summary(clean, "oracle")["asr"] + 0.5
