"""Sum up a suite of backdoors or of attacks on accuracy against the default defence's targets, as Markdown.

python benchmarks/targets.py runs/core
"""

import itertools
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from fedsieve.report.measures import percent
from fedsieve.report.suite_tables import paired
from fedsieve.simulation import metrics
from fedsieve.stages.bank import null


def line(*cells):
    print("| " + " | ".join(cells) + " |")


def heading(*titles):
    print()
    line(*titles)
    line(*["---"] * len(titles))


def pooled(runs, rate, count):
    total = sum(run[count] for run in runs)
    return sum((run[rate] or 0) * run[count] for run in runs) / total if total else None


def by_scenario(runs):
    """Each scenario's group, name and runs by defence, group by group. Without an attack, fedavg is the Oracle."""
    found = defaultdict(lambda: defaultdict(list))
    for run in runs:
        found[run["group"], run["scenario"]][run["defense"]].append(run)
    order = list(dict.fromkeys(group for group, _ in found))
    for (group, name), defenses in sorted(found.items(), key=lambda item: order.index(item[0][0])):
        if not any(run["poisoned"] for run in defenses["fedavg"]):
            defenses["oracle"] = defenses["oracle"] or defenses["fedavg"]
        yield group, name, defenses


def mean(runs, measure):
    return percent(*(run.get(measure) for run in runs))


def gap(defenses, name, measure):
    """A defence's difference from the Oracle, paired by seed."""
    return percent(*paired(defenses[name], defenses["oracle"], measure))


def backdoors(scenarios):
    heading("Group", "Scenario", "Seeds", "ASR, fedavg", "ASR", "ASR − Oracle", "Accuracy − Oracle", "TPR", "FPR")
    for group, name, defenses in scenarios:
        ours, gaps = defenses["default"], (gap(defenses, "default", key) for key in ("asr", "accuracy"))
        successes = mean(defenses["fedavg"], "asr"), mean(ours, "asr")
        line(group, name, str(len(ours)), *successes, *gaps, mean(ours, "tpr"), mean(ours, "fpr"))


def accuracy(scenarios):
    measures = {"accuracy": "Accuracy", "flipped_accuracy": "Flipped class"}
    columns = list(itertools.product(measures, ("fedavg", "default")))
    titles = (f"{measures[key]}, {defense} − Oracle" for key, defense in columns)
    heading("Group", "Scenario", "Seeds", *titles, "TPR", "FPR")
    for group, name, defenses in scenarios:
        ours, gaps = defenses["default"], (gap(defenses, defense, key) for key, defense in columns)
        line(group, name, str(len(ours)), *gaps, mean(ours, "tpr"), mean(ours, "fpr"))


def fine(share):
    return "–" if share is None else f"{100 * share:.2f}"


def totals(runs):
    ours = [run for run in runs if run["defense"] == "default"]
    heading("Pooled over updates", "%")
    for group in dict.fromkeys(run["group"] for run in ours if run["poisoned"]):
        line(f"TPR, {group}", percent(pooled([run for run in ours if run["group"] == group], "tpr", "poisoned")))
    line("FPR, refused or undone", fine(pooled(ours, "fpr", "clean")))
    line("FPR, on arrival", fine(pooled(ours, "fpr_on_arrival", "clean")))
    aimed = [run for run in ours if not run["on_accuracy"] or run.get("flipped_accuracy") is not None]
    caught = [run | {"caught": (run["tpr_on_arrival"] or 0) * run["poisoned"]} for run in aimed]
    line("Right target", percent(pooled(caught, "target_rate", "caught")))


def log(folder, run):
    return json.loads((folder / "cells" / f"{run['cell']}.json").read_bytes())["rounds"]


def undone(updates):
    fates = defaultdict(list)
    for update in (update for update in updates if update["decision"] == "accepted"):
        fates["poisoned" if update["role"] == "poisoned" else "honest"].append(update)
    heading("Accepted updates", "Number", "Undone later, %", "Left with under half their weight, %")
    for role, own in fates.items():
        shares = [u["undone"] for u in own], [u["scores"].get("weight", 1) < 0.5 for u in own]
        line(role, f"{len(own):,}", *(fine(statistics.fmean(share)) for share in shares))


def false_alarms(updates):
    """The honest updates' recorded scores against the thresholds of other rates."""
    scores = [u["scores"]["trigger"] for u in updates if u["role"] != "poisoned" and "trigger" in u["scores"]]
    heading("Rate set, %", f"Share of {len(scores):,} honest scores above its threshold, %")
    for rate in (0.0001, 0.0005, 0.002, 0.01, 0.05) if scores else ():
        line(f"{100 * rate:g}", fine(statistics.fmean(score > null.threshold(rate) for score in scores)))


def main(folder):
    runs, updates = json.loads((folder / "summary.json").read_bytes())["runs"], []
    for run in (run for run in runs if run["defense"] == "default"):
        rounds = log(folder, run)
        updates += metrics.fates(rounds)
        if "fpr_on_arrival" not in run:  # its rates leave out what was undone
            run.update(metrics.rates(rounds))
    tables = defaultdict(list)
    for group, name, defenses in by_scenario(runs):
        on_accuracy = any(run.get("on_accuracy") for own in defenses.values() for run in own)
        tables[accuracy if on_accuracy else backdoors].append((group, name, defenses))
    for table, scenarios in tables.items():
        table(scenarios)
    totals(runs)
    undone(updates)
    false_alarms(updates)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
