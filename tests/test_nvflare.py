"""The NVFlare controller, in NVFlare's own simulator."""

import os
import sys
from pathlib import Path

import loopback
import psutil
import pytest
import torch

import fedsieve
from fedsieve.core import audit

SERVER = """
import os, torch
from fedsieve import Defense
def defense():
    return Defense(torch.nn.Linear(2, 2), "median", audit=os.environ["AUDIT"])
"""
# Each site adds its number to every weight, as a whole model or as a difference. The last sends NaN.
CLIENT = """
import nvflare.client as flare
flare.init()
site = int(flare.get_site_name()[-1])
while flare.is_running():
    sent = flare.receive().params
    step = float("nan") if site == 3 else site
    kind = "DIFF" if site == 2 else "FULL"
    flare.send(flare.FLModel(params_type=kind, params={k: v * (site != 2) + step for k, v in sent.items()}))
"""
# NVFlare finds free ports by listening on every interface for a moment.
ONLY_LOOPBACK = """
import socket
bind = socket.socket.bind
socket.socket.bind = lambda self, where: bind(self, ("127.0.0.1", 0) if where == ("", 0) else where)
"""
JOB = """
import torch
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.job_config.api import FedJob
from nvflare.job_config.script_runner import ScriptRunner
from fedsieve.nvflare import DefendedFedAvg
if __name__ == "__main__":
    job = FedJob(name="defended")
    job.to_server(DefendedFedAvg(defense="site_server:defense", num_clients=3, num_rounds=2, exclude_vars=EXCLUDED))
    start = __file__.replace("job.py", "start.pt")
    job.to_server(PTFileModelPersistor(source_ckpt_file_full_name=start), id="persistor")
    job.to_server("site_server.py")
    job.to_clients(ScriptRunner(script="site_client.py"))
    job.simulator_run("work", n_clients=3, threads=3)
"""


@pytest.mark.parametrize("excluded", [None, "weight"])
def test_two_rounds_with_a_site_that_sends_nan(excluded, tmp_path):
    for name, code in {
        "site_server.py": SERVER,
        "site_client.py": CLIENT,
        "job.py": JOB.replace("EXCLUDED", repr(excluded)),
        "sitecustomize.py": ONLY_LOOPBACK,
    }.items():
        Path(name).write_text(code)
    torch.save({"weight": torch.zeros(2, 2), "bias": torch.zeros(2)}, "start.pt")
    listening = set()
    with loopback.private_home() as environment:
        modules = os.pathsep.join(map(str, (tmp_path, Path(fedsieve.__file__).parents[1])))
        environment |= {"AUDIT": str(tmp_path / "audit.jsonl"), "PYTHONPATH": modules}
        with loopback.started([sys.executable, tmp_path / "job.py"], environment) as job:
            for _ in range(400):
                try:
                    sockets = [own for process in job.children(recursive=True) for own in process.net_connections()]
                    listening |= {own.laddr.ip for own in sockets if own.status == "LISTEN"}
                    job.wait(0.5)
                    break
                except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                    continue
    decisions = [
        [update["decision"] for update in record["updates"]] for record in audit.read(tmp_path / "audit.jsonl")
    ]
    assert decisions == [["accepted", "accepted", "invalid"]] * 2
    final = torch.load(next(tmp_path.glob("work/**/FL_global_model.pt")))["model"]
    assert final["bias"].tolist() == [3, 3]
    assert final["weight"].unique().tolist() == [0 if excluded else 3]
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
