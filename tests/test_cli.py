"""The commands, and the files that they read and write."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import fedsieve

from fedsieve.simulation import catalog, config
from fedsieve.simulation.bench import suite

ROOT = Path(__file__).parents[1]
SMALL = """
rounds = 2
data = { source = "données 1.npz" }
server = { samples = 16 }
model = { name = "mlp" }
federation = { clients = 8, per_round = 6 }
attack = { trigger = "patch", style = "honest", target = 1 }
"""
SUITE = f"""
seeds = [0, 1]
[base]
defenses = ["fedavg"]
{SMALL}
[scenarios."=a|b"]
grid = {{ "federation.alpha" = [0.5, 5.0] }}
"""


@pytest.fixture
def folder(arrays):
    Path("my files").mkdir()
    np.savez("my files/données 1.npz", **arrays, classes=["a", "<script>[bold]", "c", "d"])
    return Path("my files")


def test_a_run_fills_its_folder_and_never_anothers(folder):
    (folder / "run.toml").write_text(SMALL, encoding="utf-8-sig", newline="\r\n")
    done = fedsieve("run", str(folder / "run.toml"))
    assert done.exit_code == 0, done.output
    out = Path("runs/1")
    summary = json.loads((out / "summary.json").read_text())
    assert summary["format"] == 1
    assert [run["defense"] for run in summary["runs"]] == ["fedavg", "default"]
    assert {"accuracy", "asr", "ba", "tpr", "fpr", "seconds"} <= summary["runs"][0].keys()
    assert f"{100 * summary['runs'][1]['accuracy']:.1f}" in done.stdout
    assert len((out / "rounds.jsonl").read_text().splitlines()) == 4
    assert config.parse(config.Scenario, json.loads((out / "config.json").read_text())) == config.load(
        folder / "run.toml"
    )

    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script>[" not in page
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)"', page))
    again = fedsieve("run", str(folder / "run.toml"), "--out", str(out))
    assert again.exit_code == 2
    assert "not empty" in again.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("roundz = 3", "did you mean 'rounds'"),
        ("rounds = 0", "rounds: Input should be greater than 0"),
        ('defenses = ["defualt"]', "did you mean 'default'"),
        ("federation = { alfa = 1 }", "federation: unknown setting 'alfa'; did you mean 'alpha'"),
        ("federation = { clients = 5 }", "per_round is 10, but can be at most clients = 5"),
        ("federation = { alpha = nan }", "federation.alpha"),
        ('training = { optimizer = "adamw" }', "did you mean 'adam'"),
        ('model = { name = "resnet-18" }', "did you mean 'resnet18'"),
        ('model = { name = "nowhere:build" }', "Cannot import the model"),
        ('model = { name = "torch.nn:Identity" }', "logits of shape (1, 28, 28)"),
        ('data = { source = "absent.npz" }', "there is no file"),
        ('attack = { trigger = "pixle" }', "did you mean 'pixel'"),
        ("attack = { target = 10 }", "attack.target is 10, but the data's labels are 0 to 9"),
        ("attack = { start = 41 }", "attack.start is 41"),
        ("options.default.false_alarm = 0.1", "did you mean 'false_alarm_rate'"),
        ("options.default.false_alarm_rate = 2", "false_alarm_rate must be between"),
        ("server = { samples = 0 }", "samples"),
        ("rounds = ", "not TOML"),
        ("", "holds no settings"),
    ],
)
def test_a_bad_setting_is_refused_by_name_before_anything_is_written(line, message):
    Path("bad.toml").write_text(line)
    done = fedsieve("run", "bad.toml")
    assert done.exit_code == 2
    assert message in done.stderr
    assert not Path("runs").exists()


def test_letter_case_in_names_does_not_matter():
    loud = {"Defenses": ["FedAvg"], "model": {"Name": "ResNet18"}, "training": {"optimizer": "Adam"}}
    quiet = {"defenses": ["fedavg"], "model": {"name": "resnet18"}, "training": {"optimizer": "adam"}}
    assert config.parse(config.Scenario, loud) == config.parse(config.Scenario, quiet)


def test_list_names_everything():
    words = fedsieve("list").stdout.split()
    for names in (catalog.DEFENSES.entries, catalog.TRIGGERS.entries, catalog.MODELS.entries, suite.BUILT_IN):
        assert set(names) <= set(words)


def test_a_killed_suite_resumes_and_gives_the_same_tables_with_any_number_of_workers(folder):
    (folder / "grid.toml").write_text(SUITE, encoding="utf-8")
    command = [sys.executable, "-m", "fedsieve", "bench", str(folder / "grid.toml"), "--out"]
    with subprocess.Popen([*command, "killed", "--workers", "1"]) as process:
        while not (finished := list(Path("killed/cells").glob("*.json"))) and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    written = finished[0].stat().st_mtime_ns
    subprocess.run([*command, "killed", "--workers", "1"], check=True)
    subprocess.run([*command, "whole", "--workers", "2"], check=True)
    assert finished[0].stat().st_mtime_ns == written

    killed, whole = (json.loads(Path(out, "summary.json").read_text())["runs"] for out in ("killed", "whole"))
    assert len(whole) == 4
    assert [run | {"seconds": 0} for run in killed] == [run | {"seconds": 0} for run in whole]
    assert re.search(
        r"\| =a\\\|b alpha=5.0 \| fedavg \| 2 \| [\d.]+ ± [\d.]+ ", Path("whole/results.md").read_text("utf-8")
    )
    assert "'=a|b" in Path("whole/results.csv").read_text("utf-8")


@pytest.mark.parametrize(
    "path", [*suite.BUILT_IN.values(), *ROOT.glob("benchmarks/*.toml")], ids=lambda path: path.stem
)
def test_shipped_suites_are_valid(path, tmp_path):
    for name in ("cifar10", "cifar100", "gtsrb", "mnist", "stl10", "southwest", "random-images"):
        (tmp_path / f"{name}.npz").touch()
    for name in ("ag-news", "ag-news-test", "sst2", "sst2-test", "shakespeare", "adult", "nsl-kdd"):
        (tmp_path / f"{name}.csv.gz").touch()
    (tmp_path / "har.npz").touch()
    assert suite.cells(suite.read(path), tmp_path, scale="small")
    cells = suite.cells(suite.read(path), tmp_path)
    assert suite.published(path).keys() <= {(cell.name, cell.defense) for cell in cells}
