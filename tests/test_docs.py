"""The examples in the README and the manual run as they are printed."""

import importlib
import json
import re
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import cohort, fedsieve, images, tiny_model
from modalities import patients, reviews, write_csv
from PIL import Image
from test_flower import Grid

from fedsieve.simulation import config
from fedsieve.simulation.bench import smoke, suite

ROOT = Path(__file__).parents[1]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def names():
    model = tiny_model()
    given = {"model": model, "weights": model.state_dict(), "images": images(), "rounds": 2}
    return {**given, "train_clients": lambda sent: cohort(sent, count=8), "__name__": __name__}


def test_the_readmes_example(names, capsys):
    exec(examples("README.md", "python")[0], names)
    assert names["result"].aggregated
    assert names["result"].verdicts["client-7"].reason in capsys.readouterr().out


def test_the_server_examples(names):
    for example in examples("docs/server.md", "python"):
        exec(example, names)
    assert (names["result"].round, names["result"].aggregated) == (3, True)
    assert fedsieve("report", "audit.jsonl").exit_code == 0


def test_the_flower_example(names, inside_a_flower_run):
    exec(examples("docs/frameworks.md", "python")[0], given := names | {"grid": Grid()})
    assert given["result"].train_metrics_clientapp[2]["fedsieve-accepted"] == 7


def test_the_scan_example(monkeypatch, tmp_path):
    layers = "nn.Conv2d(3, 2, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(392, 3)"
    Path("my_models.py").write_text(f"from torch import nn\ndef build():\n    return nn.Sequential({layers})")
    monkeypatch.syspath_prepend(tmp_path)
    sent = importlib.import_module("my_models").build().state_dict()
    for name, weights in {"../global-6": sent, **cohort(sent, 2)}.items():
        Path("round-7").mkdir(exist_ok=True)
        torch.save(weights, f"round-7/{name}.pt")
    Path("samples").mkdir()
    for number in range(8):
        Image.effect_noise((40 + number, 30), 50).save(f"samples/{number}.jpg")
    _, *arguments = examples("docs/files.md", "sh")[0].replace("\\", "").split()
    assert fedsieve(*arguments).exit_code == 3
    assert torch.load("global-7.pt").keys() == sent.keys()


def test_the_examples_of_your_own_parts(names, monkeypatch, tmp_path):
    stage, attack = examples("docs/extending.md", "python")
    exec(stage, names)
    Path("mine.py").write_text(stage.partition("check_stage(TooLong")[0] + attack)
    monkeypatch.syspath_prepend(tmp_path)
    settings = smoke.shrunk(tomllib.loads(examples("docs/extending.md", "toml")[0]))
    Path("mine.json").write_text(json.dumps(settings))
    assert "mine:recipe" in fedsieve("run", "mine.json").stdout


def test_the_configuration_examples():
    Path("cifar10.npz").touch()
    scenario, grid = (
        tomllib.loads(examples(f"docs/{page}.md", "toml")[0]) for page in ("configuration", "experiments")
    )
    assert config.parse(config.Scenario, scenario).attack.start == 10
    assert len(suite.cells(config.parse(suite.Suite, grid), Path())) == 12
    assert len(suite.cells(config.parse(suite.Suite, grid), Path(), only=["skew alpha=0.1"])) == 6


def test_the_examples_of_other_kinds_of_data():
    write_csv("patients.csv", patients())
    write_csv("reviews.csv", reviews())
    table, lora = examples("docs/modalities.md", "toml")
    Path("table.toml").write_text(table.replace("rounds = 10", "rounds = 1"))
    assert fedsieve("run", "table.toml").exit_code == 0
    assert config.parse(config.Scenario, tomllib.loads(lora)).model.pretrained


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
