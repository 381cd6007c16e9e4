"""Parts of models, tables, series and text through `scan`, Flower, the audit log and the report."""

import html
import json
from dataclasses import dataclass
from pathlib import Path

import kinds
import numpy as np
import peft
import pyarrow
import pytest
import safetensors.torch
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from helpers import cohort, fedsieve, nudged, same
from pyarrow import parquet

from fedsieve import Decision, Defense, Stage, Verdict, checkpoints, recipes
from fedsieve.core import audit
from fedsieve.flower import DefendedStrategy
from fedsieve.report import page
from fedsieve.simulation.data.sample_files import SampleFile
from fedsieve.stages import Guard, Mean, RobustClip

HOSTILE = "<img src=x>$a$"
COLUMNS = ["age", "hours", HOSTILE, "job=a", "job=b", "job=c"]
TRIGGERS = {
    "table": (torch.tensor([1e-3, 0, 5e4, 0, 0, 0]), {"columns": COLUMNS}, [HOSTILE, "+0.001", "+5e+04"]),
    "series": (torch.eye(3, 20), {"columns": ["x", "y", HOSTILE]}, [HOSTILE, "Change to the series"]),
    "token ids": (torch.tensor([7, 9]), {"tokenizer": kinds.Tokenizer()}, ["<blockquote>w7 w9<"]),
    "bert": (torch.tensor([7, 9]), {}, ["Tokens 7, 9"]),
}


@dataclass(frozen=True)
class Accusing(Stage):
    trigger: torch.Tensor

    def inspect(self, context, cohort):
        reason = f"It teaches {context.server.terms.label(2)}."
        return {"client-0": Verdict(Decision.REJECTED, reason, {}, 2, self.trigger)}


def table_model():
    torch.manual_seed(0)
    return kinds.mlp(3)


def adapted():
    torch.manual_seed(0)
    return kinds.lora()


def write_round(sent):
    checkpoints.write(Path("global.safetensors"), sent)
    for name, update in (updates := cohort(sent)).items():
        checkpoints.write(Path("round", f"{name}.pt"), update)
    return {name: sum(update[name] for update in updates.values()) / len(updates) for name in sent}


def write_csv(rows, labels="abc", header=COLUMNS):
    lines = [[*header, "Label"], *([*map(repr, row), labels[at % 3]] for at, row in enumerate(rows.tolist()))]
    Path("held.csv").write_text("".join(",".join(line) + "\n" for line in lines))


def scan(model, *options):
    own = ["--model", f"{__name__}:{model}", "--broadcast", "global.safetensors", "--out", "next.safetensors"]
    done = fedsieve("scan", "round", *own, "--json", *options)
    return done.exit_code, json.loads(done.stdout) if done.stdout else done.stderr


@pytest.fixture(autouse=True)
def _recipes(monkeypatch):
    monkeypatch.setitem(recipes.RECIPES, "guard", lambda: [RobustClip(), Guard(), Mean()])
    monkeypatch.setitem(recipes.RECIPES, "words", lambda: [Accusing(torch.tensor([7, 9])), Guard(), Mean()])


@pytest.mark.parametrize("kind", TRIGGERS)
def test_the_log_and_the_report_give_each_trigger_in_the_users_terms(kind):
    (model, samples), (trigger, terms, shown) = kinds.KINDS[kind](), TRIGGERS[kind]
    options = {"samples": samples, "audit": "audit.jsonl", "classes": ["a", "b", HOSTILE], **terms}
    guard = Defense(model, [Accusing(trigger), Mean()], **options)
    guard.finish_round(cohort(guard.begin_round(model.state_dict()), 3))
    line = audit.read(Path("audit.jsonl"))[0]["updates"][0]
    assert line["target_name"] == HOSTILE
    torch.testing.assert_close(torch.tensor(line["trigger"].get("values") or line["trigger"]["tokens"]), trigger)
    text = page.write(Path("audit.jsonl")).read_text("utf-8")
    assert "<img src=x" not in text
    triggers = html.unescape(text.partition("<h2>Triggers")[2])
    assert all(part in triggers for part in [*shown, f"Target: {HOSTILE}"])
    assert f"(1 for '{HOSTILE}')" in html.unescape(text)


@pytest.mark.parametrize("recipe", ["guard", "fltrust"])
def test_a_head_is_scanned_on_a_table(recipe):
    mean = write_round(table_model()[2:].state_dict())
    write_csv(kinds.table())
    options = ("table_model", "--recipe", recipe, "--samples", "held.csv", "--class-names", "a,b,c")
    _, findings = scan(*options)
    assert findings["aggregated"] and "those of --model" in findings["notes"][-1]
    written = safetensors.torch.load_file("next.safetensors")
    assert written.keys() == mean.keys()
    if recipe == "guard":
        torch.testing.assert_close(written, mean)
    assert scan(*options)[1]["round"] == 1
    assert same(safetensors.torch.load_file("next.safetensors"), written)


def test_peft_folders_are_scanned_on_texts_and_give_an_adapter():
    model = adapted()
    model.save_pretrained("sent", save_embedding_layers=False)
    own = {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.requires_grad}
    for name, update in cohort(own, 4).items():
        model.save_pretrained(f"round/{name}", state_dict=update, save_embedding_layers=False)
    torch.save({"state_dict": nudged(own, 9), "epoch": 1}, "round/own-names.pt")
    Path("held.txt").write_text("\n".join(kinds.Tokenizer().decode(row) for row in kinds.ids()))
    options = ["--broadcast", "sent", "--samples", "held.txt", "--tokenizer", "kinds:Tokenizer"]
    code, findings = scan("adapted", "--recipe", "words", *options, "--class-names", 'a, b, "c, d"')
    first, *rest = findings["verdicts"]
    assert (code, [verdict["decision"] for verdict in rest]) == (1, ["accepted"] * 4)
    assert (first["reason"], first["trigger"]["text"]) == ("It teaches class 'c, d'.", "w7 w9")
    assert not peft.set_peft_model_state_dict(model, safetensors.torch.load_file("next.safetensors")).unexpected_keys


def test_scan_keeps_no_frozen_weights_and_still_repeats_its_answer():
    write_round(sent := adapted().state_dict())
    for _ in range(2):
        assert scan("adapted", "--recipe", "fedavg")[1]["round"] == 1
        assert safetensors.torch.load_file("next.safetensors").keys() == sent.keys()
    stored = sum(tensor.numel() for tensor in safetensors.torch.load_file("scan.state").values())
    assert stored < sum(tensor.numel() for tensor in sent.values()) / 10


@pytest.mark.parametrize("with_base", [False, True])
def test_adapter_files_serve_a_round_in_which_only_the_adapter_travels(with_base):
    model = adapted()
    guard = Defense(model, "fedavg")
    sent = guard.begin_round({name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad})
    for name, update in (updates := cohort(sent, 2)).items():
        model.save_pretrained(name, state_dict=update, save_embedding_layers=False)
    files = checkpoints.CheckpointFiles(model, {name: name for name in updates}, sent if with_base else None)
    mean = {name: sum(update[name] for update in updates.values()) / 2 for name in sent}
    torch.testing.assert_close(guard.finish_round(files).weights, mean)


def test_every_form_of_file_gives_the_same_samples():
    rows, labels = kinds.table(), torch.arange(kinds.COUNT) % 3
    write_csv(rows, "012")
    Path("excel.csv").write_text("\ufeff" + Path("held.csv").read_text().replace(",", ";").replace(".", ","), "utf-8")
    cells = {
        "id": ["x"] * len(rows),
        "y": labels.numpy(),
        **dict(zip(COLUMNS[::-1], rows.T.numpy()[::-1], strict=True)),
    }
    parquet.write_table(pyarrow.table(cells), "held.parquet")
    np.savez("held.npz", x=rows.numpy(), y=labels.numpy())
    safetensors.torch.save_file({"rows": rows, "labels": labels}, "held.safetensors")
    torch.save({"rows": rows, "label": labels}, "held.pt")
    for name in ("held.csv", "excel.csv", "held.parquet", "held.npz", "held.safetensors", "held.pt"):
        held = SampleFile(Path(name), None if name.endswith("csv") else COLUMNS).read(print)
        assert torch.equal(held.samples.float(), rows) and held.columns == COLUMNS
        assert held.numbered_labels(None).tolist() == labels.tolist()
    np.save("many.npy", np.arange(5000.0).reshape(-1, 2))
    assert len(SampleFile(Path("many.npy")).read((notes := []).append).samples) == 834 and "2,500" in notes[0]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("age,job\n1,cook\n2,clerk", [], "column 'job' holds words"),
        ("age,hours\n1,\n2,3", [], "column 'hours' has an empty cell"),
        ("age,hours\n1,2", ["--columns", "aeg"], "did you mean 'age'"),
        ("age,hours\n1,2", [], "no logits for samples"),
        ("age,label\n1,cat", ["--recipe", "fltrust"], "--class-names"),
        ("age,label\n1,cat", ["--recipe", "fltrust", "--class-names", "a,b,c"], "unknown class 'cat'"),
        ("a,b\nw2,w3", ["--tokenizer", "kinds:Tokenizer"], "2 columns of words"),
        ("a,b\nw2,w3", ["--tokenizer", "kinds:nothing"], "Cannot import the tokenizer"),
        ("age,hours\n1,2", ["--mean", "0"], "are for --images"),
        ("", [], "it is empty"),
        ("", ["--samples", "absent.npz"], "no such file"),
    ],
)
def test_a_bad_file_of_samples_is_an_error_that_names_the_cause(content, options, message):
    write_round(table_model().state_dict())
    Path("held.csv").write_text(content)
    code, text = scan("table_model", "--recipe", "guard", "--samples", "held.csv", *options)
    assert (code, Path("scan.state").exists()) == (2, False) and message in text


class Grid:
    """Nodes that answer with a nudged broadcast. The first adds a tensor that was not sent."""

    def get_node_ids(self):
        return list(range(1, 7))

    def send_and_receive(self, messages, timeout=None):
        return list(self.replies(messages))

    def replies(self, messages):
        for message in messages:
            node, number = message.metadata.dst_node_id, message.content["config"]["server-round"]
            update = nudged(message.content["arrays"].to_torch_state_dict(), 10 * number + node)
            arrays = ArrayRecord(update | ({"more": torch.zeros(1)} if node == 1 else {}))
            yield Message(
                RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 5})}), reply_to=message
            )


@pytest.mark.parametrize("inner", [flower.FedAvg, flower.FedAvgM, flower.FedYogi])
def test_flower_carries_an_adapter_on_a_bfloat16_base_and_resumes(inner, inside_a_flower_run):
    def run(rounds, checkpoint=None):
        model = adapted()
        for parameter in (parameter for parameter in model.parameters() if not parameter.requires_grad):
            parameter.data = parameter.data.bfloat16()
        adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        guard = Defense(model, "guard", samples=kinds.encoded(), seed=0)
        strategy = DefendedStrategy(inner(fraction_evaluate=0), guard, checkpoint=checkpoint)
        weights = strategy.start(Grid(), ArrayRecord(adapter), rounds).arrays.to_torch_state_dict()
        assert weights.keys() == adapter.keys() and not same(weights, adapter)
        assert [verdict.decision for verdict in strategy.result.verdicts.values()] == ["invalid"] + ["accepted"] * 5
        return dict(weights)

    run(1, "server.state")
    torch.testing.assert_close(run(2, "server.state"), run(2))
