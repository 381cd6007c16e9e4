"""The examples in the README and the manual run as they are printed."""

import re
import tomllib
from pathlib import Path

import pytest
from helpers import cohort, images, tiny_model

from fedsieve.simulation import config
from fedsieve.simulation.bench import suite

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


def test_the_librarys_examples(names):
    for example in examples("docs/library.md", "python"):
        exec(example, names)
    assert names["result"].round == 2
    assert Path("defense.state").exists()


def test_the_configuration_examples():
    Path("cifar10.npz").touch()
    scenario, grid = map(tomllib.loads, examples("docs/configuration.md", "toml"))
    assert config.parse(config.Scenario, scenario).attack.start == 10
    assert len(suite.cells(config.parse(suite.Suite, grid), Path())) == 12
