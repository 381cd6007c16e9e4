"""`fedsieve scan`, and reading checkpoints that may be hostile."""

import json
import os
import pickle
import resource
import shutil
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
from fedsieve.core import audit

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


def clients_of(findings):
    return [verdict["client"] for verdict in findings["verdicts"]]


def skipped_by(findings):
    return {entry["path"]: entry["maybe_client"] for entry in findings["skipped"]}


def all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_a_checkpoint_of_any_name_is_judged_and_the_rest_is_listed(sent):
    write_round(sent, count=2)
    for seed, name in enumerate(("a.pth.tar", "b.weights", "c")):
        torch.save(nudged(sent, 10 + seed), f"round/{name}")
    for stray in ("round/notes.txt", "round/._a.pt", "images/Thumbs.db"):
        Path(stray).write_text("stray")
    code, findings = scan("--recipe", "fedavg")
    assert (code, clients_of(findings)) == (0, ["a", "b", "c", "client-0", "client-1"])
    assert skipped_by(findings) == {"round/notes.txt": False, "round/._a.pt": False, "images/Thumbs.db": False}


@pytest.mark.parametrize("name", ["site.h5", "site.pt.gz", ".site.pt", ".incoming/site.pt"])
def test_a_round_is_not_clean_while_a_skipped_file_may_be_a_clients(sent, name):
    write_round(sent)
    assert scan("--recipe", "fedavg")[0] == 0
    Path("round", name).parent.mkdir(exist_ok=True)
    Path("round", name).write_bytes(b"\x89HDF")
    code, findings = scan("--recipe", "fedavg")
    shown = f"round/{Path(name).parts[0]}"
    assert (code, findings["round"], skipped_by(findings)) == (3, 1, {shown: True})
    assert f"Skipped {shown}" in fedsieve("scan", "round", *SERVER, "--recipe", "fedavg").stdout


@pytest.mark.parametrize("recipe", ["default", "foolsgold"])
def test_a_round_scanned_again_after_a_late_file_counts_once(sent, recipe):
    def history(name, rounds):
        for seed, count in rounds:
            shutil.rmtree("round", ignore_errors=True)
            write_round(sent, seed, count)
            scan("--recipe", recipe, "--state", f"{name}.state", "--audit", f"{name}.jsonl", "--out", f"{name}.pt")
        return [(record["round"], len(record["updates"])) for record in audit.read(Path(f"{name}.jsonl"))]

    late = history("late", [(0, 4), (0, 5), (1, 5), (1, 6), (1, 7), (2, 7)])
    assert late == [(1, 5), (2, 7), (3, 7)]
    if recipe == "foolsgold":
        assert history("prompt", [(0, 5), (1, 7), (2, 7)]) == late
        assert same(read("late.pt"), read("prompt.pt"))
    write_round(sent, 1)
    code, text = scan("--recipe", recipe, "--state", "late.state")
    assert (code, "judged as round 2" in text) == (2, True)


@pytest.mark.parametrize("option", ["--out", "--next", "--state", "--audit"])
@pytest.mark.parametrize("name", ["round/client-3.pth", "round/site/model.safetensors", "link.pt"])
def test_no_option_overwrites_a_clients_file(sent, option, name):
    write_round(sent)
    save_pretrained("round/site", nudged(sent, 9))
    Path("link.pt").hardlink_to("round/client-4.pth")
    before = all_files()
    code, text = scan("--recipe", "fedavg", option, name)
    assert (code, "belongs to client" in text, all_files() == before) == (2, True, True)


def test_the_servers_own_files_may_lie_in_the_rounds_folder(sent):
    options = ["--recipe", "fedavg", "--out", "round/next.pt", "--state", "round/kept", "--audit", "round/audit"]
    for seed in (0, 0, 1):
        write_round(sent, seed)
        code, findings = scan(*options)
        assert (code, findings["round"], len(findings["verdicts"])) == (0, seed + 1, 7)


@pytest.mark.parametrize(
    "failing",
    [
        ["--out", "global.pt/a.pt"],
        ["--out", "a.pt", "--next", "global.pt/a.pt"],
        ["--out", "a.pt", "--audit", "images"],
    ],
)
def test_a_file_that_cannot_be_written_leaves_all_as_it_was(sent, failing):
    write_round(sent)
    scan("--recipe", "fedavg", "--audit", "audit.jsonl")
    write_round(sent, 1)
    before = all_files()
    assert scan("--recipe", "fedavg", "--audit", "audit.jsonl", *failing)[0] == 2
    assert all_files() == before


def test_the_state_of_an_earlier_release_goes_on(sent):
    shutil.copy(Path(__file__).parent / "stored/scan-format-1.state", "scan.state")
    write_round(sent, 1)
    code, findings = scan()
    assert (code, findings["round"], len(findings["verdicts"])) == (3, 2, 7)


def test_pretrained_folders_serve_as_clients_and_as_the_broadcast(sent):
    save_pretrained("base", sent, 2)
    for at, (name, update) in enumerate(cohort(sent, 3).items()):
        save_pretrained(f"round/{name}", update, 1 + at)
    torch.save({"lr": 0.1}, "round/client-0/training_args.bin")
    code, findings = scan("--recipe", "fedavg", "--broadcast", "base")
    assert (code, clients_of(findings)) == (0, ["client-0", "client-1", "client-2"])
    assert skipped_by(findings)["round/client-0/training_args.bin"] is False


def test_adapters_are_completed_from_the_broadcast(sent):
    torch.save(sent := adapted_model().state_dict(), "global.pt")
    for name, update in (updates := cohort(sent, 2)).items():
        save_adapter(f"round/{name}", update)
    assert scan("--recipe", "fedavg", "--model", "test_scan:adapted_model", "--out", "next.pt")[0] == 0
    mean = {name: sum(update[name] for update in updates.values()) / 2 for name in sent if ".default" in name}
    torch.testing.assert_close(torch.load("next.pt"), dict(sent) | mean)


def test_a_choice_between_two_models_in_a_file_is_told(sent):
    write_round(sent, count=2)
    torch.save({"model": nudged(sent, 8), "ema": nudged(sent, 9)}, "round/two.pt")
    assert "'ema'" in scan("--recipe", "fedavg")[1]["notes"][-1]


def test_the_aggregate_keeps_the_broadcasts_wrapper_prefix(sent):
    write_round(sent)
    torch.save(wrapped := {f"module.{name}": tensor for name, tensor in sent.items()}, "global.pt")
    scan("--recipe", "fedavg", "--out", "next.pt")
    assert list(torch.load("next.pt")) == list(wrapped)


def oblong_model():
    return nn.Sequential(nn.AvgPool2d(40), nn.Linear(8, 2), nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize(("stored", "options"), [((240, 320), []), ((30, 30), ["--size", "240x320"])])
def test_oblong_images_are_taken_at_their_own_size_or_resized(sent, stored, options):
    for path in Path("images").iterdir():
        Image.effect_noise(stored[::-1], 50).save(path)
    torch.save(sent := oblong_model().state_dict(), "global.pt")
    write_round(sent, count=2)
    assert scan("--recipe", "fedavg", "--model", "test_scan:oblong_model", *options)[0] == 0
    assert "--size must be" in scan("--size", "240x")[1]


def test_blank_images_are_refused(sent):
    write_round(sent)
    for level, path in enumerate(Path("images").iterdir()):
        Image.new("L", (8, 8), level).save(path)
    assert "are blank" in scan()[1]
