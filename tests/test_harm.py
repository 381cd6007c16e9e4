"""Valid uploads and ordinary histories must not make the default harm the model or its honest clients."""

import pytest
import torch
from federation import accuracy, data, honest, mlp, new_defense, play, refused, scaled, shard, taught, trained

from fedsieve import stages

# Quicker than the whole default, where no backdoor is sought.
GUARDED = [stages.RobustClip(), stages.Guard(), stages.Mean()]


def worst(results):
    return min(accuracy(result.weights) for result in results)


def relabelled(sent, client, change, **training):
    images, labels = shard(client)
    return trained(sent, images, change(labels), **training)


def averaged(updates):
    return {name: torch.stack([update[name] for update in updates.values()]).mean(dim=0) for name in mlp().state_dict()}


def noisy(sent, size):
    return {name: tensor + size * torch.randn_like(tensor) for name, tensor in sent.items()}


ATTACKS = {
    "all labels": lambda sent, others, at: relabelled(sent, 100 + at, lambda labels: 9 - labels, epochs=4),
    "one label for all": lambda sent, others, at: relabelled(sent, 100 + at, lambda labels: 0 * labels + 3),
    "sign": lambda sent, others, at: scaled(trained(sent, *shard(100 + at)), sent, -10),
    "against the mean": lambda sent, others, at: scaled(averaged(others), sent, -10),
    "noise": lambda sent, others, at: noisy(sent, 0.3),
}


@pytest.mark.parametrize("attack", ATTACKS)
def test_three_in_ten_cannot_lower_accuracy(attack):
    def uploads(sent):
        others = honest(sent, 7)
        return others | {f"bad-{at}": ATTACKS[attack](sent, others, at) for at in range(3)}

    start = taught()
    assert worst(play(new_defense("fedavg"), start, 6, uploads)) < accuracy(start) - 0.05
    results = play(new_defense(), start, 6, uploads)
    assert worst(results) > accuracy(start) - 0.02
    assert not refused(results)


def test_a_class_that_three_in_ten_relabel_is_kept_and_named():
    def uploads(sent):
        flipped = {f"bad-{at}": relabelled(sent, 100 + at, lambda y: y.where(y != 8, 1), epochs=3) for at in range(3)}
        return honest(sent, 7, epochs=3) | flipped

    start = taught()
    oracle = play(new_defense("fedavg"), start, 8, lambda sent: honest(sent, 7, epochs=3))[-1].weights
    assert accuracy(play(new_defense("fedavg"), start, 8, uploads)[-1].weights, 8) < accuracy(oracle, 8) - 0.1
    last = play(new_defense(GUARDED), start, 8, uploads)[-1]
    assert accuracy(last.weights, 8) > accuracy(oracle, 8) - 0.02
    assert any("class 8 is class 1" in verdict.reason for verdict in last.verdicts.values())


def test_the_update_that_would_ruin_the_model_is_left_out_with_a_reason():
    def uploads(sent):
        bias = sent["3.bias"] + 100 * torch.eye(10)[3]
        return honest(sent, 5) | {"bad": trained(sent, *shard(100)) | {"3.bias": bias}}

    (result,) = play(new_defense([stages.Guard(), stages.Mean()]), start := taught(), 1, uploads)
    (reason,) = refused([result], "")
    assert result.verdicts["bad"].reason == reason
    assert "of the server's samples from their class" in reason
    assert accuracy(result.weights) > accuracy(start) - 0.02


def test_a_step_that_is_harmful_through_no_one_update_is_shortened():
    (watched,) = play(new_defense(GUARDED, server_lr=300, monitor=True), taught(), 1, lambda sent: honest(sent, 5))
    assert watched.notes == ()
    (result,) = play(new_defense(GUARDED, server_lr=300), start := taught(), 1, lambda sent: honest(sent, 5))
    assert "step was cut" in result.notes[0]
    assert accuracy(result.weights) > accuracy(start) - 0.05


@pytest.mark.parametrize("earlier", [0, 4])
@pytest.mark.parametrize(("others", "attackers"), [(1, 1), (5, 5), (4, 6)])
def test_grossly_long_updates_never_lift_the_bound(earlier, others, attackers):
    def uploads(sent):
        return honest(sent, others) | {f"bad-{at}": noisy(sent, 1) for at in range(attackers)}

    defense, start = new_defense([stages.RobustClip(), stages.Mean()]), taught()
    play(defense, start, earlier, lambda sent: honest(sent, 10))
    assert worst(play(defense, start, 8, uploads)) > accuracy(start) - 0.03


def test_one_of_two_cannot_wear_the_model_down():
    def uploads(sent):
        return honest(sent, 1) | {"bad": scaled(trained(sent, *shard(100)), sent, -1000)}

    assert worst(play(new_defense(), start := taught(), 10, uploads)) > accuracy(start) - 0.03


@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-4])
def test_a_round_of_identical_uploads_locks_nobody_out(jitter):
    defense, start = new_defense(), taught()
    play(defense, start, 3, lambda sent: honest(sent, 10))
    one = trained(start, *shard(0))
    (odd,) = play(defense, start, 1, lambda _: {f"site-{at}": noisy(one, jitter) for at in range(10)})
    assert jitter > 1e-6 or any("identical uploads" in note and "'site-9'" in note for note in odd.notes)
    later = play(defense, odd.weights, 4, lambda sent: honest(sent, 10))
    assert not refused(later)
    assert not any(result.undone for result in later)


def test_a_memory_full_of_copies_locks_nobody_out():
    defense, start = new_defense(), taught()
    one = trained(start, *shard(0))
    play(defense, start, 2, lambda _: {f"site-{at}": noisy(one, 1e-6) for at in range(20)})
    assert not refused(play(defense, start, 3, lambda sent: honest(sent, 10)))


@pytest.mark.parametrize(("monitor", "size"), [(False, 5), (True, 5), (True, 1)])
def test_differences_in_place_of_models_are_named_and_not_applied(monitor, size):
    def uploads(sent):
        return {c: {name: update[name] - sent[name] for name in sent} for c, update in honest(sent, size).items()}

    (result,) = play(new_defense(monitor=monitor), start := taught(), 1, uploads)
    assert not result.aggregated
    assert all(torch.equal(result.weights[name], start[name]) for name in start)
    assert ["a difference sent in place of a model" in reason for reason in refused([result])] == [True] * size


def test_fast_learning_from_scratch_is_not_held_back():
    start, finals = mlp().state_dict(), []
    for recipe in ("fedavg", GUARDED):
        torch.manual_seed(1)
        results = play(new_defense(recipe), start, 5, lambda sent: honest(sent, 10, epochs=5, lr=0.1))
        finals.append([accuracy(result.weights) for result in results])
    assert finals[0][0] > 0.5
    assert finals[1] == pytest.approx(finals[0], abs=0.005)


@pytest.mark.parametrize("others", [2, 5])
def test_a_client_who_brings_a_new_class_is_not_held_back(others):
    def without_bags(client, size=100):
        images, labels = shard(client, size)
        return images[labels != 8], labels[labels != 8]

    def uploads(sent):
        usual = {f"site-{client}": trained(sent, *without_bags(client)) for client in range(others)}
        return usual | {"site-new": trained(sent, *(part[data()[1] == 8][:100] for part in data()))}

    start, learnt = trained(mlp().state_dict(), *without_bags(0, 5000)), []
    for recipe in ("fedavg", GUARDED):
        torch.manual_seed(1)
        results = play(new_defense(recipe), start, 30, uploads)
        learnt.append(accuracy(results[-1].weights, 8))
    assert learnt[0] > accuracy(start, 8) + 0.3
    assert learnt[1] > learnt[0] - 0.03
    assert not refused(results)


def test_a_site_with_far_more_data_is_told_of_the_cap_and_still_teaches():
    def uploads(sent):
        small = {f"site-{client}": trained(sent, *shard(client, 50)) for client in (50, 60)}
        return small | {"big": trained(sent, *shard(0, 4000))}

    start, counts = mlp().state_dict(), {"big": 4000, "site-50": 50, "site-60": 50}
    plain, ours = (
        play(new_defense(recipe), start, 20, uploads, lambda _: counts)[-1] for recipe in ("fedavg", GUARDED)
    )
    assert "4,000 examples was capped at 100" in ours.verdicts["big"].reason
    assert accuracy(ours.weights) > accuracy(plain.weights) - 0.02
