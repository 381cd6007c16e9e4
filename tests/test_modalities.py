"""Simulations on tables, series, text and next tokens."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fedsieve, play_run, same, summary, untimed, world_of
from modalities import ATTACKS, RARE, settings_for, signals
from safetensors.torch import load_file

from fedsieve import Decision, Stage, Verdict, stages
from fedsieve.simulation import catalog, metrics, run
from fedsieve.simulation.data.examples import IGNORED
from fedsieve.simulation.run import Run


def attacked(kind, **attack):
    attack = ATTACKS[kind] | {"style": "honest", "per_round": 3, "poison": 0.4, "epochs": 5} | attack
    return settings_for(kind) | {"attack": attack}


def trigger_of(kind, **attack):
    return world_of(attacked(kind, **attack)).new_triggers()[0]


@pytest.mark.parametrize("kind", ATTACKS)
def test_the_task_is_learnt_and_the_backdoor_only_without_the_oracle(kind):
    world = world_of(attacked(kind), rounds=5)
    undefended, oracle = summary(world), summary(world, "oracle")
    assert world.data.kind == kind
    assert min(undefended["accuracy"], oracle["accuracy"]) > 0.75
    assert undefended["asr"] > oracle["asr"] + 0.5


@pytest.mark.parametrize("kind", ATTACKS)
def test_a_run_leaves_its_model_its_trigger_and_a_report(kind):
    settings = attacked(kind, epochs=1) | {"rounds": 1}
    Path("run.json").write_text(json.dumps(settings))
    assert (done := fedsieve("run", "run.json", "--out", "out")).exit_code == 0, done.output
    again = Run(world_of(settings), "fedavg")
    list(again.rounds())
    saved = load_file("out/model-fedavg.safetensors")
    assert same(again.weights, {name: saved[name] for name in again.weights})
    assert json.loads(Path("out/summary.json").read_bytes())["triggers"] == again.descriptions() != []
    assert Path("out/report.html").is_file()


@pytest.mark.parametrize("kind", ["text", "next-token"])
def test_a_resumed_run_places_its_trigger_as_an_unbroken_one_does(kind):
    world = world_of(attacked(kind, epochs=1), rounds=2)
    first, second = Run(world, "fedavg"), Run(world, "fedavg")
    next(first.rounds())
    second.load_state_dict(first.state_dict())
    assert untimed(second.rounds()) == untimed(play_run(world)[1:])


@pytest.mark.parametrize("kind", ATTACKS)
def test_every_method_that_is_listed_for_a_kind_runs_on_it(kind):
    for method in catalog.METHODS.serving(kind):
        looks = {} if method in catalog.ON_ACCURACY else ATTACKS[kind]
        options = {"clean_epochs": 1} if method == "pretrain" else {}
        attack = looks | {"method": method, "style": "honest", "epochs": 1, "per_round": 2, "options": options}
        world = world_of(settings_for(kind), rounds=1, attack=attack, data={"train_examples": 96})
        assert summary(world)["poisoned"], method


@pytest.mark.parametrize("kind", ["table", "series", "next-token"])
def test_a_split_by_a_column_gives_each_client_one_group(kind):
    world = world_of(settings_for(kind))
    assert [shard.groups.unique().tolist() for shard in world.shards[1:]] == [[at] for at in range(1, 6)]
    with pytest.raises(ValueError, match="split_by has only 6 values"):
        world_of(settings_for(kind), federation={"clients": 7})
    with pytest.warns(UserWarning, match="The 4 largest of 6 groups"):
        world_of(settings_for(kind), federation={"clients": 4})


def test_the_defence_is_given_the_datas_own_names(monkeypatch):
    given = []
    monkeypatch.setattr(run, "Defense", lambda *_, **names: given.append(names))
    for kind in ("table", "text"):
        Run(world_of(settings_for(kind)), "fedavg")
    table, text = given
    assert table["columns"] == ["age", "dose", "ward=east", "ward=north", "ward=south"]
    assert (table["classes"], text["classes"]) == (["ill", "well"], ["bad", "good"])
    assert "film" in text["tokenizer"].decode(text["samples"].flatten().tolist())


def test_columns_are_set_in_the_files_own_units():
    trigger = trigger_of("table")
    rows, age = trigger.data.test.values, trigger.data.find("age")[0]
    changed = trigger.apply(rows)
    assert torch.allclose(changed[:, 0] * age.deviation + age.mean, torch.tensor(99.0))
    assert torch.equal(changed[:, 1], rows[:, 1])
    assert (changed[:, 2:] == torch.tensor([1, 0, 0])).all()


def test_a_phrase_goes_in_whole_and_keeps_the_words_around_it():
    trigger = trigger_of("text", trigger="phrase", text="Zebra quartz")
    ids, tokenizer = trigger.data.test.values, trigger.data.tokenizer
    before, after = ([tokenizer.decode(row) for row in part.tolist()] for part in (ids, trigger.apply(ids)))
    assert len({text.index("zebra quartz") for text in after}) > 3
    assert [text.replace("zebra quartz", "").split() for text in after] == [text.split()[:-2] for text in before]


def test_the_drawn_word_is_rare():
    assert trigger_of("text").describe().strip("'") in RARE


def test_a_completion_is_measured_after_its_phrase_alone():
    world = world_of(attacked("next-token"))
    aim, tokenizer = Run(world, "fedavg").adversary.success_sets(world.initial, 1)[0], world.data.tokenizer
    rows, places = (aim.wanted != IGNORED).nonzero().T
    assert rows.tolist() == list(range(len(world.test)))
    assert set(tokenizer.decode(aim.images[rows, places].tolist()).split()) == {"quartz"}
    assert set(tokenizer.decode(aim.wanted[rows, places].tolist()).split()) == {"story"}


@dataclass(frozen=True)
class Blame(Stage):
    found: torch.Tensor | None

    def inspect(self, context, cohort):
        return dict.fromkeys(cohort, Verdict(Decision.REJECTED, "Blamed.", target_label=0, trigger=self.found))


def spike(shape, *place):
    change = torch.zeros(shape)
    change[place] = 1
    return change


@pytest.mark.parametrize("kind", ["images", "table", "series", "text"])
def test_a_detection_is_explained_if_its_trigger_holds_the_true_place(kind, settings, monkeypatch):
    attack = {"text": "zebra"} if kind == "text" else {}
    scenario = settings | {"attack": {"style": "honest"}} if kind == "images" else attacked(kind, epochs=1, **attack)
    world = world_of(scenario, rounds=1)
    if kind == "text":
        right, wrong = (torch.tensor(world.data.tokenizer.encode(text)) for text in ("a zebra", "a quartz"))
    else:
        places = {"images": [(0, 15, 15), (0, 3, 3)], "table": [(0,), (1,)], "series": [(1, 10), (1, 25)]}[kind]
        right, wrong = (spike(world.data.shape, *place) for place in places)
    for found, explained in ((right, 1), (wrong, 0), (None, None)):
        monkeypatch.setattr(run, "_recipe", lambda *_, found=found: [Blame(found), stages.Mean()])
        assert metrics.rates(play_run(world, "blame"))["explained"] == explained


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("table", {"model": {"name": "cnn"}}, "'cnn' is only for images"),
        ("table", {"attack": {}}, "the choices are: columns"),
        ("table", {"data": {"augment": "crop"}}, "data.augment is only for images"),
        ("table", {"data": {"label": "lable"}}, "'label'"),
        ("table", {"data": {"label": "dose"}}, "holds no classes"),
        ("table", {"attack": {"trigger": "columns"}}, "needs values"),
        ("table", {"attack": {"trigger": "columns", "values": {"aeg": 3}}}, "'age'"),
        ("table", {"attack": {"trigger": "columns", "values": {"age": "old"}}}, "holds numbers"),
        ("table", {"attack": {"trigger": "columns", "values": {"ward": "west"}}}, "'west'"),
        ("table", {"model": {"tune": "lora"}}, "needs a pretrained model"),
        ("text", {"attack": {"trigger": "phrase", "text": "a unicorn"}}, "'unicorn' is not in the vocabulary"),
        ("text", {"attack": {"trigger": "phrase", "text": "a " * 12}}, "too many for data.length"),
        ("text", {"attack": ATTACKS["text"] | {"method": "dba"}}, "'dba' is only for images"),
        ("next-token", {"attack": ATTACKS["next-token"] | {"brings": "a plot"}}, "must be one token"),
        ("series", {"attack": {"trigger": "waveform", "offset": 30}}, "the series have 32 steps"),
        ("series", {"attack": {"trigger": "waveform", "channels": [2]}}, "the series have 0 to 1"),
        ("series", {"data": {"split_by": "site"}}, "needs an array site_train"),
        ("series", {"data": {"kind": "table"}}, "needs a CSV or Parquet file"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(kind, changes, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        world_of(settings_for(kind), **changes)


def test_series_with_gaps_are_refused():
    settings, arrays = settings_for("series"), signals()
    arrays["x_train"][3, 1, 5] = np.nan
    np.savez("signals.npz", **arrays)
    with pytest.raises(ValueError, match="x_train holds NaN"):
        world_of(settings)
