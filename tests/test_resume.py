"""Kills, restarts, and files from earlier versions."""

import json
import multiprocessing
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import cohort, defense, fedsieve, scenario_of, tiny_model, untimed

from fedsieve.core import storage
from fedsieve.simulation.folder import simulate

STORED = Path(__file__).parent / "stored"
KILLS = 25
PRELOADED = ["pytest", "typer.testing", "torch._dynamo"]


def records(folder):
    return untimed(json.loads(line) for line in Path(folder, "rounds.jsonl").read_text().splitlines())


def killed(target, *arguments, after):
    """Run `target` in a process that is killed `after` seconds past its first step. Returns its steps."""
    context = multiprocessing.get_context("forkserver")
    # The fork server cannot import this file, so it loads what this file does.
    context.set_forkserver_preload([name for name in sys.modules if name.startswith("fedsieve")] + PRELOADED)
    steps = context.RawValue("i", 0)
    process = context.Process(target=target, args=(steps, *arguments))
    process.start()
    while not steps.value and process.is_alive():
        time.sleep(0.002)
    time.sleep(after)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    return steps.value


def keep_running(steps, scenario, folder):
    torch.set_num_threads(1)
    simulate(scenario, folder, lambda record: setattr(steps, "value", record["round"]))


def keep_saving(steps, path):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5000))
    guard = defense("fedavg", model)
    if path.exists():
        guard.load(path)
    while True:
        sent = guard.begin_round(model.state_dict())
        guard.save(path)
        number = guard.finish_round({0: sent, 1: sent}).round
        guard.save(path)
        steps.value = number


def test_kills_during_saves_lose_at_most_the_round_in_progress(tmp_path):
    rng = random.Random(0)
    for _ in range(KILLS):
        saved = killed(keep_saving, tmp_path / "state", after=0.03 * rng.random())
        assert storage.load_tree(tmp_path / "state", torch.device("cpu"))["state"]["rounds"] in (saved, saved + 1)


def test_kills_during_a_run_lose_at_most_the_round_in_progress(settings, tmp_path):
    rng, scenario = random.Random(0), scenario_of(settings, rounds=10_000, attack={"style": "honest"})
    for _ in range(KILLS):
        played = killed(keep_running, scenario, tmp_path / "run", after=0.06 * rng.random())
        progress = storage.load_tree(tmp_path / "run/checkpoint.state", torch.device("cpu"))
        assert progress["run"]["run"]["played"] in (played, played + 1)
    simulate(scenario_of(settings, rounds=played, attack={"style": "honest"}), tmp_path / "whole")
    lines = (tmp_path / "run/rounds.jsonl").read_text().splitlines()[:played]
    assert untimed(map(json.loads, lines)) == records("whole")


@pytest.mark.parametrize(
    "attack",
    [{"trigger": "iba", "method": "neurotoxin"}, {"trigger": "a3fl", "method": "3dfed", "per_round": 2}],
    ids=str,
)
def test_a_run_that_stops_after_every_round_equals_one_that_never_does(settings, attack):
    def stop(_):
        raise KeyboardInterrupt

    scenario = scenario_of(settings, rounds=3, defenses=["default", "fedavg"], attack={"style": "honest", **attack})
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            simulate(scenario, Path("stopped"), stop)
    with pytest.raises(ValueError, match="no unfinished run with these settings"):
        simulate(scenario.model_copy(update={"seed": 1}), Path("stopped"))
    for folder in ("stopped", "whole"):
        simulate(scenario, Path(folder))
    assert records("stopped") == records("whole")
    assert not Path("stopped/checkpoint.state").exists()


def test_a_second_run_cannot_enter_a_folder_in_use(settings):
    def intrude(_):
        with pytest.raises(ValueError, match="Another run is using"):
            simulate(scenario_of(settings), Path("run"))

    simulate(scenario_of(settings), Path("run"), intrude)
    assert len(records("run")) == 2


def test_ctrl_c_says_how_to_resume():
    Path("long.toml").write_text('rounds = 9999\ndefenses = ["fedavg"]\nmodel.name = "mlp"')
    with subprocess.Popen(
        [sys.executable, "-m", "fedsieve", "run", "long.toml"], stderr=subprocess.PIPE, text=True
    ) as run:
        while not Path("runs/1/rounds.jsonl").exists() and run.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        run.send_signal(signal.SIGINT)
        message = run.communicate()[1]
    assert run.returncode == 130
    assert "To resume: fedsieve run long.toml --out runs/1" in message
    assert "Traceback" not in message


def test_state_of_format_1_opens_whole():
    model = tiny_model()
    guard = defense("default", model)
    guard.load(STORED / "format-1.state")
    bank = guard.state_dict()["state"]["stages"][1]
    assert len(bank["recent"]) == 28
    result = guard.finish_round(cohort(guard.state_dict()["state"]["open"]["before"], seed=4))
    assert (result.round, result.calibrating, result.aggregated) == (5, False, True)


def test_updates_that_were_kept_only_as_sketches_open_as_the_same_updates():
    def sketches(stored):
        (guard := defense("default", tiny_model())).load_state_dict(stored)
        return torch.stack([update["sketch"] for update in guard.state_dict()["state"]["stages"][1]["recent"]]).float()

    stored = storage.load_tree(STORED / "format-1-with-pulls.state", "cpu")
    whole = sketches(stored)
    for update in stored["state"]["stages"][1]["updates"]:
        del update["pull"]
    assert 0.9 < (sketches(stored) * whole).sum(dim=1).min() < 0.999  # those lack the biases


def test_the_pulls_in_state_of_format_1_can_still_be_undone():
    guard = defense("default", tiny_model())
    guard.load(STORED / "format-1-with-pulls.state")
    state = guard.state_dict()["state"]
    assert len(state["ledger"]["held"]) == 28
    entry = state["ledger"]["entries"]["1:'client-4'"]
    entry["convicted"], before = True, state["open"]["before"]
    result = guard.finish_round(dict.fromkeys("ab", before))
    assert result.undone == ((1, "client-4"),)
    torch.testing.assert_close(
        before["0.weight"] - result.weights["0.weight"], entry["pull"][:36].view(4, 1, 3, 3).float()
    )


def test_a_runs_folder_of_format_1_still_gives_a_report_and_runs_again():
    shutil.copytree(STORED / "run-format-1", "old")
    assert fedsieve("report", "old").exit_code == 0
    assert "A backdoor was taught in rounds 1 to 2" in Path("old/report.html").read_text("utf-8")
    assert fedsieve("run", "old/config.json").exit_code == 0
