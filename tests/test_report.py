"""The report and the audit log. Those tests that need Chromium are skipped without it."""

import html
import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import cohort, defense, fedsieve, tiny_model

from fedsieve import Decision, Stage, Verdict, stages
from fedsieve.core import audit
from fedsieve.report import answers, page, tables
from fedsieve.report.story import Story

HOSTILE = "</script><img src=x onerror=\"document.title='run'\">"
ENDS = [("fedavg", 0.7, 0.1), ("default", 0.8, 0.9)]  # accuracy overall, and on a flipped class
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


class Suspicious(Stage):
    def inspect(self, context, cohort):
        return {HOSTILE: Verdict(Decision.REJECTED, "It teaches a patch.", {"trigger": 9.0}, 2, torch.eye(8)[None])}


@pytest.fixture
def log(capsys):
    model = tiny_model()
    guard = defense([Suspicious(), stages.Mean()], model, audit="logs/audit.jsonl")
    for _ in range(3):
        sent = guard.begin_round(model.state_dict())
        guard.finish_round(cohort(sent, 2) | {HOSTILE: sent, 2**64 - 1: {}})
    assert capsys.readouterr() == ("", "")
    return Path("logs/audit.jsonl")


def pointed_at(report, column, row):
    """The page's title, and what it says when a cell of its first map is clicked."""
    probe = f"""<script>drawn.then(() => {{
        const canvas = document.querySelector("canvas");
        const [left, top, width, height] = canvas.dataset.geometry.split(",").map(Number);
        canvas.onclick({{offsetX: left + {column + 0.5} * width, offsetY: top + {row + 0.5} * height}});
    }})</script>"""
    Path("probe.html").write_text(report.read_text("utf-8") + probe, "utf-8")
    command = [CHROMIUM, *OFFLINE, f"--user-data-dir={Path('profile').resolve()}", "--virtual-time-budget=60000"]
    dom = subprocess.run([*command, "--dump-dom", "probe.html"], capture_output=True, timeout=120).stdout.decode()
    return [html.unescape(re.search(f"<{tag}>(.*?)</{tag}>", dom)[1]) for tag in ("title", "output")]


def test_a_servers_log_gives_a_report_that_opens_with_the_answer(log):
    assert fedsieve("report", "logs").exit_code == 0
    text = Path("logs/report.html").read_text("utf-8")
    assert "3 of 12 updates in 3 rounds showed signs of a backdoor (3 for label 2) and were kept out" in text
    assert "18446744073709551615" in text
    assert HOSTILE not in text
    assert not re.search(r'(src|href)="(?!data:|#)', text)


def test_a_line_cut_short_by_a_kill_costs_only_its_round(log):
    log.write_bytes(log.read_bytes()[:-30])
    model = tiny_model()
    guard = defense("fedavg", model, audit=log)
    guard.finish_round(cohort(guard.begin_round(model.state_dict()), 2))
    assert [len(record["updates"]) for record in audit.read(log)] == [4, 4, 2]


def test_a_log_of_format_1_opens_and_a_newer_one_is_refused():
    stored = (Path(__file__).parent / "stored/audit-format-1.jsonl").read_text()
    Path("old.jsonl").write_text(stored)
    assert "1 of 3 updates" in page.write(Path("old.jsonl")).read_text("utf-8")
    Path("new.jsonl").write_text(stored.replace('"format": 1', '"format": 2'))
    assert "has format 2" in fedsieve("report", "new.jsonl").stderr


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_a_flagged_cell_leads_to_its_reason_and_ids_stay_text(log):
    title, said = pointed_at(page.write(log), 1, 3)
    assert (title, said) == ("fedsieve report", f"Round 2, client {HOSTILE}: rejected. It teaches a patch.")


def test_a_thousand_clients_by_a_thousand_rounds_stay_under_10_mb():
    rng = random.Random(0)

    def verdict(client):
        score = round(rng.gauss(0, 3), 3)
        reason = f"It teaches the model to give label {rng.randrange(10)} to images with a spot: its score is {score}."
        decision = "rejected" if score > 2.5 else "accepted"
        return {
            "client": client,
            "decision": decision,
            "reason": reason,
            "scores": {"trigger": score},
            "target_label": 2,
        }

    clients = [str(rng.getrandbits(64)) for _ in range(1000)]
    rounds = [
        {"round": n, "updates": list(map(verdict, clients)), "seconds": {"inspect": 1}, "calibrating": False}
        for n in range(1, 1001)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit, "read", lambda _: rounds)
        Path("audit.jsonl").touch()
        report = page.write(Path("audit.jsonl"))
    assert report.stat().st_size < 10e6


@pytest.mark.parametrize(
    ("asr", "words"),
    [(0.02, "got in under fedavg (ASR 90.0%), but stayed out under default"), (0.3, "got partly in under default")],
)
def test_a_runs_answer_tells_the_backdoors_fate_and_the_cost(asr, words):
    rounds = [{"round": n, "updates": [{"role": "poisoned" if n > 1 else "honest"}]} for n in (1, 2, 3)]
    runs = [
        {"defense": "fedavg", "asr": 0.9, "accuracy": 0.8},
        {"defense": "default", "asr": asr, "accuracy": 0.79, "fpr": 0.01, "seconds": {"train": 9, "inspect": 6}},
    ]
    sentence = answers.about_run(Story("", {"fedavg": rounds, "default": rounds}, runs))
    assert "rounds 2 to 3" in sentence and words in sentence
    assert sentence.endswith("refused 1.0% of honest updates, changed accuracy by -1.0 points and took 2 s a round.")


def result(scenario, defense, accuracy, **more):
    run = {"scenario": scenario, "defense": defense, "seed": 0, "accuracy": accuracy, "asr": None, "on_accuracy": True}
    costs = {"fpr": 0.02, "fpr_on_arrival": 0.01, "poisoned": 1, "clean": 9, "seconds": {"train": 4, "inspect": 2}}
    return run | costs | more


def test_a_runs_answer_tells_what_an_attack_did_to_accuracy():
    rounds = [{"round": 1, "updates": [{"role": "poisoned"}]}]
    runs = [result("", name, accuracy, flipped_accuracy=flipped) for name, accuracy, flipped in ENDS]
    assert answers.about_run(Story("", {"fedavg": rounds, "default": rounds}, runs)) == (
        "Accuracy was attacked in rounds 1 to 1: it ended at 70.0% under fedavg and 80.0% under default; "
        "on the flipped class, at 10.0% under fedavg and 90.0% under default; default refused or undid 2.0% of "
        "honest updates, changed accuracy by +10.0 points and took 2 s a round."
    )


def test_a_suites_answer_keeps_backdoors_and_attacks_on_accuracy_apart():
    noise = [result("noise", name, accuracy) for name, accuracy, _ in ENDS]
    flip = [result("flip", name, 0.8, flipped_accuracy=0.5, asr=0.01) for name in ("fedavg", "default")]
    oracle = [result("noise", "oracle", 0.81), result("flip", "oracle", 0.8, flipped_accuracy=0.9, asr=0)]
    patch = [result("patch", "default", 0.8, asr=0.9, on_accuracy=False)]
    assert answers.about_suite(noise + flip + oracle + patch).startswith(
        "Under default, the backdoor stayed out in 0 of 1 scenarios with one; accuracy held in 1 of 2 scenarios "
        "with an attack on it, against 0 of 2 undefended; it refused or undid 2.0% of honest updates"
    )
    assert "accuracy averaged 80.0% in the scenarios with an attack on it, against 70.0%" in answers.about_suite(noise)


def test_a_run_with_an_attack_on_accuracy_gets_a_report(settings):
    attack = {"method": "label-flip", "options": {"source": 1}}
    Path("flip.json").write_text(json.dumps(settings | {"attack": attack, "defenses": ["fedavg", "oracle"]}))
    assert fedsieve("run", "flip.json", "--out", "flip").exit_code == 0
    text = Path("flip/report.html").read_text("utf-8")
    assert "Accuracy was attacked in rounds 1 to 2" in text and "Flipped class %" in text
    assert "A backdoor was taught" not in text and "<h2>Triggers" not in text


def test_names_stay_text_in_latex():
    text = tables.latex([["Name", "ASR %"], ["[a]_b & \\input{x}", "1.0 ± 0.5"]], names=1)
    assert r"{[}a]\_b \& \textbackslash{}input\{x\} & 1.0 $\pm$ 0.5 \\" in text
    assert r"ASR \%" in text
