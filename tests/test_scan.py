"""`fedsieve scan`, and reading checkpoints that may be hostile."""

import json
import os
import pickle
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import cohort, defense, fedsieve, nudged, same, tiny_model
from PIL import Image
from torch import nn

from fedsieve import checkpoints

SERVER = [
    "--model",
    "helpers:tiny_model",
    "--broadcast",
    "global.pt",
    "--images",
    "images",
    "--mean",
    0.5,
    "--std",
    0.3,
]


@pytest.fixture
def sent():
    Path("images").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (16, 8, 8), dtype=np.uint8)):
        Image.fromarray(image).save(f"images/{number}.png")
    torch.save(sent := tiny_model().state_dict(), "global.pt")
    return sent


def write_round(sent, seed=0, count=7):
    """Each client saves in another way."""
    for at, (name, update) in enumerate(cohort(sent, count, seed).items()):
        if at % 5 < 3:
            checkpoints.write(Path("round", name + (".safetensors", ".npz", ".PT")[at % 5]), update)
        else:
            optimizer = torch.optim.Adam(tiny_model().parameters()).state_dict()
            nest = "state_dict" if at % 5 == 3 else "model"
            torch.save(
                {nest: {f"module.{k}": v for k, v in update.items()}, "optimizer": optimizer}, f"round/{name}.pth"
            )


def scan(*options):
    done = fedsieve("scan", "round", *SERVER, "--json", *options)
    return done.exit_code, json.loads(done.stdout) if done.stdout else done.stderr


def read(path):
    return checkpoints.CheckpointFiles(tiny_model(), {0: path})[0]


def save_pretrained(folder, state, shards=1):
    """As transformers does."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text("{}")
    names = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
    places = {key: names[at % shards] if shards > 1 else "model.safetensors" for at, key in enumerate(state)}
    for name in set(places.values()):
        safetensors.torch.save_file({key: state[key] for key in state if places[key] == name}, Path(folder, name))
    if shards > 1:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def adapted_model():
    """With the names that peft gives to a LoRA layer, and to a head that is trained whole."""

    def adapter(*sizes):
        return nn.ModuleDict({"default": nn.Linear(*sizes, bias=False)})

    def frozen(*sizes):
        return nn.Linear(*sizes).requires_grad_(False)

    fc = nn.ModuleDict({"base_layer": frozen(64, 5), "lora_A": adapter(64, 2), "lora_B": adapter(2, 5)})
    head = nn.ModuleDict({"original_module": frozen(5, 3), "modules_to_save": adapter(5, 3)})

    class Adapted(nn.ModuleDict):
        def forward(self, images):
            fc, head, x = *self.base_model.model.values(), images.flatten(1)
            return head.modules_to_save.default(fc.base_layer(x) + fc.lora_B.default(fc.lora_A.default(x)))

    return Adapted({"base_model": nn.ModuleDict({"model": nn.ModuleDict({"fc": fc, "head": head})})})


def save_adapter(folder, state):
    """As peft does."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "adapter_config.json").write_text("{}")
    saved = {k.replace(".modules_to_save", "").replace(".default", ""): t for k, t in state.items() if ".default" in k}
    safetensors.torch.save_file(saved, Path(folder, "adapter_model.safetensors"))


def test_every_format_gives_the_librarys_aggregate(sent):
    write_round(sent)
    code, findings = scan("--recipe", "median", "--out", "next.safetensors")
    assert (code, findings["status"], len(findings["verdicts"])) == (0, "clean", 7)
    guard = defense("median", tiny_model())
    expected = guard.finish_round(cohort(guard.begin_round(sent))).weights
    assert same(dict(sorted(read("next.safetensors").items())), dict(sorted(expected.items())))


def test_the_default_says_clean_only_once_it_has_seen_enough_and_counts_no_round_twice(sent):
    outcomes = []
    for seed in (0, 0, 1, 2, 3):
        write_round(sent, seed)
        code, findings = scan("--audit", "audit.jsonl")
        outcomes.append((code, findings["round"]))
    assert outcomes == [(3, 1), (3, 1), (3, 2), (3, 3), (0, 4)]
    assert os.stat("scan.state").st_mode & 0o077 == os.stat("audit.jsonl").st_mode & 0o077 == 0  # noqa: PTH116
    assert "another recipe" in scan("--recipe", "median")[1]


def test_a_corrupt_file_is_that_clients_invalid(sent):
    write_round(sent)
    for name in ("client-0.safetensors", "client-1.npz", "client-2.PT"):
        Path("round", name).write_bytes(Path("round", name).read_bytes()[:-40])
    Path("round/[red]\x1b.pt").touch()
    code, findings = scan("--recipe", "fedavg")
    assert (code, [v["decision"] for v in findings["verdicts"]]) == (1, ["invalid"] * 4 + ["accepted"] * 4)
    table = fedsieve("scan", "round", *SERVER, "--recipe", "fedavg").stdout
    assert "[red]\\x1b" in table and "Flagged:" in table


def test_a_recipe_that_needs_a_probe_or_history_never_reports_clean_without(sent):
    write_round(sent)
    assert scan("--recipe", "foolsgold", "--state", "gold.state")[0] != 0
    code, findings = scan("--recipe", "indicator")
    assert (code, findings["verdicts"]) == (3, [])
    assert "--next" in findings["notes"][0]
    assert fedsieve("scan", *SERVER, "--recipe", "indicator", "--next", "planted.pt").exit_code == 0
    write_round(read("planted.pt"))
    assert len(scan("--recipe", "indicator", "--broadcast", "planted.pt")[1]["verdicts"]) == 7


def test_one_client_is_too_few_to_call_clean_or_flagged(sent):
    write_round(sent, count=1)
    assert scan("--recipe", "fedavg")[0] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "nowhere:build"], "Cannot import"),
        (["--model", "mlp", "--classes", 3], "does not fit the model"),
        (["--broadcast", "absent.pt"], "no such file"),
        (["--std", "0.1,0.2"], "one number for each channel"),
        (["--size", 20], "no logits"),
        (["--out", "global.pt"], "must not be overwritten"),
        (["--out", "next.txt"], "must end in"),
    ],
)
def test_bad_input_is_an_error_that_leaves_no_state(sent, options, message):
    write_round(sent)
    code, text = scan(*options)
    assert (code, message in text, Path("scan.state").exists()) == (2, True, False)


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def repickled(path, pickled):
    with zipfile.ZipFile("global.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith(".pkl") else old.read(name))


def test_hostile_files_are_refused_under_a_memory_cap(sent):
    write_round(sent, count=2)
    with Path("round/oversized.safetensors").open("wb") as file:
        file.truncate(1 << 36)
    with (
        zipfile.ZipFile("round/bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("4.weight.npy", "w") as file,
    ):
        for _ in range(100):
            file.write(bytes(1 << 20))
    torch.save(Calls(os.mkdir, ("ran",)), "round/code.pt")
    torch.save(Calls(bytearray, (1 << 36,)), "round/allocates.pt")
    tangle = ()
    for _ in range(80):
        tangle = (tangle, tangle)
    repickled("round/tangled.pt", b"\x80\x02}" + pickle.dumps(tangle, 2)[2:-1] + b"K\x00s.")
    repickled("round/deep.pt", b"\x80\x02})" + b"\x85" * 900_000 + b"K\x00s.")
    torch.save(nudged(sent, 0) | {"4.weight": torch.zeros(1).expand(10**6, 10**6)}, "round/stretched.pt")

    command = [sys.executable, "-m", "fedsieve", "scan", "round", *map(str, SERVER), "--recipe", "fedavg", "--json"]
    done = subprocess.run(
        command,
        env=os.environ
        | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        capture_output=True,
        timeout=120,
    )
    reasons = {verdict["client"]: verdict["reason"] for verdict in json.loads(done.stdout)["verdicts"]}
    expected = {
        **{
            "oversized": "the file has 68,719,476,736 bytes",
            "bomb": "unpacks to",
            "code": "mkdir",
            "allocates": "bytearray",
        },
        **{
            "tangled": "tangled",
            "deep": "tangled",
            "stretched": "shape",
            "client-0": "accepted",
            "client-1": "accepted",
        },
    }
    assert {client: part for client, part in expected.items() if part in reasons[client]} == expected
    assert (done.returncode, Path("ran").exists()) == (1, False)
