"""An attack of one's own defines its success, and undone updates count in the rates."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from helpers import play_run, same, scenario_of, summary, world_of

from fedsieve.report import suite_tables
from fedsieve.simulation import metrics
from fedsieve.simulation.attacks.methods.base import Method
from fedsieve.simulation.attacks.success import SuccessSet
from fedsieve.simulation.bench import runner
from fedsieve.simulation.bench.suite import Cell
from fedsieve.simulation.run import Run


class AllToAll(Method):
    def poisoned(self, images, labels):
        count, images, labels = len(images) // 2, images.clone(), labels.clone()
        images[-count:], labels[-count:] = self.triggered(images[-count:]), (labels[-count:] + 1) % 4
        return images, labels


class OneSource(Method):
    def poisoned(self, images, labels):
        images, _ = super().poisoned(images, labels)
        return images, labels.masked_fill((labels == 1) & (torch.arange(len(labels)) < self.count(images)), 3)


class Prepared(Method):
    def upload(self):
        self.label = 2
        self.plot.memory["uploads"] = self.plot.memory.get("uploads", 0) + 1
        return super().upload()

    def poisoned(self, images, labels):
        images, labels = super().poisoned(images, labels)
        labels[: self.count(images)] = self.label
        labels[-1] = 1  # noise, on an image with no trigger
        return images, labels


class CleanLabel(Method):
    def poisoned(self, images, labels):
        return self.triggered(images).where((labels == self.trigger.target)[:, None, None, None], images), labels


class Same(Method):
    def poisoned(self, images, labels):
        return super().poisoned(images, labels)


class OwnTest(Method):
    def success_set(self, test):
        return SuccessSet(test[:3].floats(), test.labels[:3], test.labels[:3] + 1)


class Copycat(Method):
    needs_honest = True

    def upload(self):
        copied = {name: tensor.clone() for name, tensor in self.plot.honest[0].items()}
        for tensor in self.plot.honest[0].values():
            tensor.zero_()
        return copied


def attacked(settings, method, **attack):
    attack = {"method": f"{__name__}:{method}" if method[0].isupper() else method, "style": "honest", **attack}
    return world_of(settings, attack=attack)


def test_asr_follows_an_all_to_all_attack(settings):
    settings |= {"rounds": 1, "federation": {"clients": 2, "per_round": 1, "alpha": 10}}
    world = attacked(settings, "AllToAll", epochs=30, size=4)
    assert summary(world)["asr"] > 0.9
    assert summary(world, "oracle")["asr"] < 0.5
    assert "true/-1/0" in Run(world, "fedavg").pictures()


@pytest.mark.parametrize(
    ("method", "wanted", "target"),
    [
        ("AllToAll", {0: 1, 1: 2, 2: 3, 3: 0}, None),
        ("OneSource", {1: 3, 3: 3}, 3),
        ("Prepared", dict.fromkeys(range(4), 2), 2),
        *((name, dict.fromkeys(range(4), 0), 0) for name in ("CleanLabel", "vanilla", "flood", "frame", "dba")),
    ],
)
def test_the_labels_that_a_method_teaches_are_found(settings, method, wanted, target):
    world = attacked(settings, method)
    adversary = Run(world, "oracle").adversary
    (aim,) = adversary.success_sets(world.initial, 1)
    assert set(zip(aim.labels.tolist(), aim.wanted.tolist(), strict=True)) == set(wanted.items())
    assert adversary.memory == {}
    assert play_run(world, "oracle")[0]["updates"][0]["true_target"] == target


def test_finding_the_labels_leaves_the_run_as_it_is(settings):
    runs = [
        Run(attacked(settings, method, trigger="edge-case", images="fashion-mini"), "fedavg")
        for method in ("vanilla", "Same")
    ]
    plain, probed = ([record["asr"] for record in run.rounds()] for run in runs)
    assert plain == probed
    assert same(*(run.state_dict()["run"]["weights"] for run in runs))


def test_a_method_can_bring_its_own_success_set(settings):
    world = attacked(settings, "OwnTest")
    (aim,) = Run(world, "fedavg").adversary.success_sets(world.initial, 1)
    assert aim.wanted.tolist() == (world.test.labels[:3] + 1).tolist()


def test_an_own_method_gets_copies_of_the_honest_uploads(settings):
    world = attacked(settings, "Copycat")
    copied, first, *_ = Run(world, "fedavg").uploads(world.initial, 1)
    assert copied.role == "poisoned"
    assert same(copied.weights, first.weights)


def record(number, undone, **roles_and_decisions):
    updates = [
        {"client": client, "role": role, "decision": decision, "target_label": None, "true_target": 0}
        for client, (role, decision) in roles_and_decisions.items()
    ]
    return {"round": number, "updates": updates, "undone": undone, "notes": []}


def test_an_update_counts_once_if_it_is_refused_or_undone():
    honest, poisoned = ("honest", "accepted"), ("poisoned", "accepted")
    rounds = [
        record(1, [], a=honest, b=("honest", "repaired"), c=("control", "accepted"), x=poisoned),
        record(2, [[1, "b"], [1, "c"], [1, "x"]], a=honest, c=("control", "accepted"), x=poisoned),
    ]
    expected = {"fpr": 0.4, "fpr_on_arrival": 0.2, "control_rate": 0.5, "tpr": 0.5, "tpr_on_arrival": 0}
    assert expected.items() <= metrics.rates(rounds).items()
    rounds[1]["notes"] = [
        f"The update of client {client} in round 1 is undone." for _, client in rounds[1].pop("undone")
    ]
    assert expected.items() <= metrics.rates(rounds).items()


def test_a_round_logs_what_was_undone(settings, monkeypatch):
    run = Run(world_of(settings), "fedavg")
    finish, first = run.defense.finish_round, run.world.cohort(1)[0]

    def undoing(*arguments):
        result = finish(*arguments)
        return type(result)(**vars(result) | {"undone": ((1, first),) if result.round == 2 else ()})

    monkeypatch.setattr(run.defense, "finish_round", undoing)
    rounds = list(run.rounds())
    assert [one["undone"] for one in rounds] == [[], [[1, str(first)]]]
    assert metrics.summarise(rounds, 1)["fpr"] == 1 / 8


def test_the_targets_script_tabulates_both_kinds_of_attack_with_cells_that_lack_keys(settings, capsys):
    attacks = {"flip": {"method": "label-flip", "options": {"source": 1}}, "patch": {"style": "honest"}}
    results = []
    for name, attack in attacks.items():
        for defense in ("fedavg", "oracle", "default"):
            cell = Cell(name, "all", scenario_of(settings, rounds=1, defenses=[defense], attack=attack))
            played = runner.play(cell.scenario)
            if name == "patch":
                for key in ("tpr_on_arrival", "fpr_on_arrival", "on_accuracy", "flipped_accuracy"):
                    del played["summary"][key]
                del played["rounds"][0]["undone"]
            runner.store(Path(), cell, played)
            results.append(runner.result(Path(), cell))
    suite_tables.write(Path(), results, "")
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/targets.py"))["main"](Path())
    printed, (plain, oracle, *_) = capsys.readouterr().out, json.loads(Path("summary.json").read_bytes())["runs"]
    assert f"| all | flip | 1 | {100 * (plain['accuracy'] - oracle['accuracy']):.1f} |" in printed
    assert "Flipped class, default − Oracle" in printed
    assert "| all | patch | 1 |" in printed
