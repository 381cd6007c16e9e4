"""The sentences that a report opens with: was there an attack, did it work, and what did the defence cost?"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from fedsieve.report import suite_tables
from fedsieve.report.measures import defense_seconds
from fedsieve.report.story import Record, Story

_IN = 0.5  # the ASR from which a backdoor is in
_OUT = 0.1  # and up to which it is out, unless the Oracle shows that a clean model scores higher
_NEAR_ORACLE = 0.05
_HELD = 0.02  # how far below the Oracle's accuracy may be, and still have held
_REFERENCES = ("fedavg", "oracle")


def _outcome(asr: float, oracle: float | None) -> str:
    return "out" if asr <= max(_OUT, (oracle or 0) + _NEAR_ORACLE) else "in" if asr >= _IN else "partly in"


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _false_alarms(runs: Sequence[Record], share: float) -> str:
    """A summary with no rate on arrival beside its FPR counted refusals alone."""
    verb = "refused or undid" if all("fpr_on_arrival" in run for run in runs) else "refused"
    return f"{verb} {share:.1%} of honest updates"


def _fate_of_backdoor(runs: dict[str, Record]) -> str:
    outcomes = defaultdict(list)
    for name, run in runs.items():
        if run["asr"] is not None:
            outcomes[_outcome(run["asr"], runs.get("oracle", {}).get("asr"))].append(f"{name} (ASR {run['asr']:.1%})")
    verbs = {"in": "got in", "partly in": "got partly in", "out": "stayed out"}
    fates = [f"{verb} under {_listed(outcomes[key])}" for key, verb in verbs.items() if outcomes[key]]
    return ", but ".join(fates) or "was not measured"


def _fate_of_accuracy(runs: dict[str, Record]) -> str:
    def ends(measure: str) -> str:
        return _listed([f"{run[measure]:.1%} under {name}" for name, run in runs.items()])

    flipped = all(run.get("flipped_accuracy") is not None for run in runs.values())
    return f"ended at {ends('accuracy')}" + (
        f"; on the flipped class, at {ends('flipped_accuracy')}" if flipped else ""
    )


def about_run(story: Story) -> str:
    runs = {run["defense"]: run for run in story.summaries}
    if not (window := story.window):
        sentence = "There was no backdoor"
    elif any(run.get("on_accuracy") for run in runs.values()):
        sentence = f"Accuracy was attacked in rounds {window[0]} to {window[1]}: it {_fate_of_accuracy(runs)}"
    else:
        sentence = f"A backdoor was taught in rounds {window[0]} to {window[1]}: it {_fate_of_backdoor(runs)}"
    if name := leading([*runs]):
        run = runs[name]
        costs = [_false_alarms([run], run["fpr"] or 0)]
        if plain := runs.get("fedavg"):
            costs.append(f"changed accuracy by {100 * (run['accuracy'] - plain['accuracy']):+.1f} points")
        costs.append(f"took {defense_seconds(run) / len(story.rounds[name]):.2g} s a round")
        sentence += f"; {name} {_listed(costs)}"
    return f"{sentence}."


def leading(defenses: Sequence[str]) -> str | None:
    """The defence that a reader most likely asks about: their own, or the default, or else the last real one."""
    real = [name for name in defenses if name not in _REFERENCES]
    return max(reversed(real), key=lambda name: (":" in name, name == "default"), default=None)


def about_server(story: Story) -> str:
    (rounds,) = story.rounds.values()
    updates = [update for record in rounds for update in record["updates"]]
    tally = Counter(update["decision"] for update in updates)
    blamed = Counter(
        u["target_label"] for u in updates if u["decision"] != "accepted" and u["target_label"] is not None
    )
    extent = f"of {len(updates):,} updates in {len(rounds):,} round{'s' * (len(rounds) > 1)}"
    if blamed:
        ((label, times),) = blamed.most_common(1)
        fate = "still went into the model, as the defence only monitors"
        fate = fate if any(record.get("monitor") for record in rounds) else "were kept out or repaired"
        target = f"'{story.targets[label]}'" if label in story.targets else f"label {label}"
        found = f"{blamed.total():,} {extent} showed signs of a backdoor ({times:,} for {target}) and {fate}"
    else:
        found = f"None {extent} showed signs of a backdoor"
        found += ", though the defence is still calibrating" * rounds[-1]["calibrating"]
    others = tally["rejected"] + tally["repaired"] - blamed.total()
    notes = [f"{others:,} were refused on other grounds"] * bool(others)
    notes += [f"{tally['invalid']:,} were malformed"] * bool(tally["invalid"])
    seconds = statistics.fmean(sum(record["seconds"].values()) for record in rounds)
    return f"{found}; {_listed([*notes, f'the defence took {seconds:.2g} s a round'])}."


def margins(runs: Sequence[Record], defense: str) -> dict[str, tuple[float, float | None]]:
    """For each scenario with a backdoor: the defence's mean ASR, and the Oracle's."""
    groups = suite_tables.grouped(runs)
    return {
        scenario: (asr, suite_tables.mean(groups.get((scenario, "oracle"), []), "asr"))
        for (scenario, name), own in groups.items()
        if name == defense
        and any(run["poisoned"] and not run.get("on_accuracy") for run in own)
        and (asr := suite_tables.mean(own, "asr")) is not None
    }


def losses(runs: Sequence[Record], defense: str) -> dict[str, float]:
    """For each scenario with an attack on accuracy and an Oracle: how far below that the defence's accuracy ended.

    It is the mean over the seeds that both have, and the larger of the overall loss and the flipped class's.
    """
    groups, found = suite_tables.grouped(runs), {}
    for scenario in dict.fromkeys(run["scenario"] for run in runs if run.get("on_accuracy")):
        ours, oracle = (groups.get((scenario, name), []) for name in (defense, "oracle"))
        gaps = [suite_tables.paired(oracle, ours, measure) for measure in ("accuracy", "flipped_accuracy")]
        if gaps[0]:
            found[scenario] = max(map(statistics.fmean, filter(None, gaps)))
    return found


def _score(name: str, claim: str, kind: str, passed: Callable[[str], list[bool]]) -> str:
    """In how many scenarios `claim` is true under a defence, and under none. Empty if there are no such scenarios."""
    if not (ours := passed(name)):
        return ""
    against = f", against {sum(plain)} of {len(plain)} undefended" if (plain := passed("fedavg")) else ""
    return f"{claim} in {sum(ours)} of {len(ours)} scenarios with {kind}" + against * (name != "fedavg")


def _about_accuracy(runs: Sequence[Record], name: str) -> str:
    def held(defense: str) -> list[bool]:
        return [round(loss, 9) <= _HELD for loss in losses(runs, defense).values()]

    if score := _score(name, "accuracy held", "an attack on it", held):
        return score
    attacked = [run for run in runs if run.get("on_accuracy")]
    ours, plain = (suite_tables.mean([r for r in attacked if r["defense"] == d], "accuracy") for d in (name, "fedavg"))
    against = "" if plain is None or name == "fedavg" else f", against {plain:.1%} undefended"
    return "" if ours is None else f"accuracy averaged {ours:.1%} in the scenarios with an attack on it{against}"


def about_suite(runs: Sequence[Record]) -> str:
    defenses = list(dict.fromkeys(run["defense"] for run in runs))
    name = leading(defenses) or defenses[0]
    own = [run for run in runs if run["defense"] == name]
    refused = sum((run["fpr"] or 0) * run["clean"] for run in own) / max(1, sum(run["clean"] for run in own))
    cost = sum(map(defense_seconds, own)) / sum(run["seconds"]["train"] for run in own)
    costs = f"{_false_alarms(own, refused)} and took {cost:.2f} times the clients' training time"

    def stayed_out(defense: str) -> list[bool]:
        return [_outcome(*pair) == "out" for pair in margins(runs, defense).values()]

    findings = [_score(name, "the backdoor stayed out", "one", stayed_out), _about_accuracy(runs, name)]
    if not any(findings):
        return f"No scenario had a backdoor; {name} {costs}."
    return f"Under {name}, {'; '.join(filter(None, findings))}; it {costs}."
