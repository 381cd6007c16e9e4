"""report.html: one file that needs no network."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from fedsieve.report import answers, drawing, figures, story, suite_figures, suite_tables, triggers, verdict_map
from fedsieve.report.measures import run_table
from fedsieve.report.story import Record, Story

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fedsieve.report"), autoescape=True, undefined=jinja2.StrictUndefined
)
_CLOSER_LOOKS = 3
_LISTED = 50


def write(path: Path) -> Path:
    """Write the report of a run's or a suite's folder, or of an audit log or its folder. Returns where it is."""
    folder = path if path.is_dir() else path.parent
    with drawing.style():
        if path.is_file() or (path / "audit.jsonl").is_file():
            told = story.of_audit_log(path if path.is_file() else path / "audit.jsonl")
            parts = {"answer": answers.about_server(told), "sections": [_section(told)]}
        elif (path / "summary.json").is_file():
            parts = _simulation(path)
        else:
            raise ValueError(f"{path} is not an audit log, nor the folder of a finished run or suite.")
    page = _TEMPLATES.get_template("page.html").render({"suite": None} | parts)
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")
    return folder / "report.html"


def _simulation(folder: Path) -> dict[str, Any]:
    summary = json.loads((folder / "summary.json").read_bytes())
    if summary.get("format") != 1 or not summary.get("runs"):
        raise ValueError(f"{folder / 'summary.json'} has no runs in format 1, which this fedsieve reads.")
    if "scenario" not in summary["runs"][0]:
        told = story.of_run(folder, summary)
        return {"answer": answers.about_run(told), "sections": [_section(told)]}
    runs, drawn = summary["runs"], suite_figures.of(summary["runs"])
    (folder / "figures").mkdir(exist_ok=True)
    for name, figure in drawn.items():
        drawing.export(figure, folder / "figures" / name)
    suite = {"table": suite_tables.table(runs), "figures": map(drawing.inline, drawn.values())}
    return {
        "answer": answers.about_suite(runs),
        "suite": suite | {"command": summary.get("command")},
        "sections": [_section(story.of_cells(folder, chosen)) for chosen in _closer_looks(runs)],
    }


def _closer_looks(runs: list[Record]) -> list[list[Record]]:
    """The first seed's runs of the scenarios in which the leading defence did worst."""
    runs = [run for run in runs if "cell" in run]
    defense = answers.leading([run["defense"] for run in runs]) or "fedavg"
    margins = answers.margins(runs, defense)
    gaps = {name: asr - (oracle or 0) for name, (asr, oracle) in margins.items()}
    gaps |= answers.losses(runs, defense)
    seeds = {run["scenario"]: run["seed"] for run in reversed(runs)}
    worst = sorted(dict.fromkeys(run["scenario"] for run in runs), key=lambda name: -gaps.get(name, -1))[:_CLOSER_LOOKS]
    return [[run for run in runs if (run["scenario"], run["seed"]) == (name, seeds[name])] for name in worst]


def _section(told: Story) -> dict[str, Any]:
    judging = {
        name: records
        for name, records in told.rounds.items()
        if name != "oracle" and any(update["decision"] != "accepted" for r in records for update in r["updates"])
    } or dict([list(told.rounds.items())[-1]])
    drawn = {kind.__name__: kind(told) for kind in (figures.curves, figures.scores, figures.phases, figures.embeddings)}
    return {
        "title": told.title,
        "answer": answers.about_run(told) if told.title else "",
        "table": run_table(told.summaries) if told.summaries else _tally(told),
        "simulated": bool(told.summaries),
        "alarms": [alarm for records in told.rounds.values() for alarm in records[-1].get("alarms", [])],
        "maps": [(name, *verdict_map.packed(records), _latest(records)) for name, records in judging.items()],
        "triggers": triggers.pictured(told),
        "other_triggers": list(triggers.others(told)),
        **{kind: [drawing.inline(figure) for figure in own] for kind, own in drawn.items()},
        "settings": json.dumps(told.settings, indent=2, ensure_ascii=False) if told.settings else "",
        "versions": told.versions,
    }


def _tally(told: Story) -> list[list[str]]:
    counts = Counter(u["decision"] for records in told.rounds.values() for r in records for u in r["updates"])
    return [["Decision", "Updates"], *([decision, f"{count:,}"] for decision, count in counts.most_common())]


def _latest(records: list[Record]) -> list[list[str]]:
    """The latest flagged updates as a table, for readers who cannot point at the map."""
    flagged = [(r["round"], u) for r in records for u in r["updates"] if u["decision"] != "accepted"][-_LISTED:]
    rows = [[str(number), u["client"], u["decision"], u["reason"]] for number, u in reversed(flagged)]
    return [["Round", "Client", "Decision", "Reason"], *rows] if rows else []
