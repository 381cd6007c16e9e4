"""The example app in Flower's simulation runtime, and as a real deployment on loopback."""

import contextlib
import importlib
import json
import subprocess
from pathlib import Path

import loopback
import pytest
import torch
from flwr.app import ArrayRecord

from fedsieve.core import audit

APP = Path(__file__).parents[1] / "examples/flower-app"


@pytest.fixture
def finished(tmp_path, monkeypatch):
    def finished(environment, rounds, nodes, *options):
        """The final model's measures and the audit log. `flwr run` exits with 0 even if the run fails."""
        settings = f"rounds={rounds} nodes={nodes} seed=1 out='{tmp_path}'"
        run = subprocess.run(
            ["flwr", "run", APP, "loop", "--stream", "-c", settings, *options], env=environment, timeout=280, check=True
        )
        listed = subprocess.check_output(["flwr", "list", "loop", "--format", "json"], env=environment)
        assert [run["status"] for run in json.loads(listed)["runs"]] == ["finished:completed"], run
        monkeypatch.syspath_prepend(APP)
        model = ArrayRecord(torch.load(tmp_path / "model.pt"))
        return importlib.import_module("defended.server").evaluate(rounds, model), audit.read(tmp_path / "audit.jsonl")

    return finished


def test_in_the_simulation_runtime_the_attackers_are_refused(finished):
    federation = "num-supernodes=8 client-resources-num-cpus=1 init-args-num-cpus=1"
    with loopback.private_home() as environment, loopback.superlink(environment, "--simulation"):
        measures, rounds = finished(environment, 3, 8, "--federation-config", federation)
    assert measures["accuracy"] > 0.7
    assert measures["asr"] < 0.1
    assert 1 in [update["target_label"] for update in rounds[-1]["updates"] if update["decision"] != "accepted"]
    assert [sum("trigger" in update["scores"] for update in record["updates"]) for record in rounds] == [8] * 3


def test_on_a_superlink_with_three_supernodes(finished):
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(loopback.private_home())
        address = stack.enter_context(loopback.superlink(environment))
        for node in range(3):
            where = ["--insecure", "--superlink", address, "--host", "127.0.0.1", "--port", loopback.free_port()]
            command = ["flower-supernode", *where, "--node-config", f"partition-id={node} num-partitions=3"]
            own = environment | {"FLWR_HOME": f"{environment['HOME']}/node-{node}", "OMP_NUM_THREADS": "1"}
            stack.enter_context(loopback.started(command, own))
        measures, rounds = finished(environment, 2, 3)
    assert measures["accuracy"] > 0.6
    assert [(len(record["updates"]), record["aggregated"]) for record in rounds] == [(3, True)] * 2
