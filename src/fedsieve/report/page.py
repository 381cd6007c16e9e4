"""report.html for a run's folder: one file that needs no network."""

import json
from pathlib import Path

import jinja2
import numpy as np

from fedsieve.report import figures
from fedsieve.report.measures import run_table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fedsieve.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def write(folder: Path) -> Path:
    """Write the report from the folder's files, and return its path."""
    for name in ("summary.json", "config.json", "rounds.jsonl", "triggers.npz"):
        if not (folder / name).is_file():
            raise ValueError(f"{folder} is not the folder of a finished run: it has no {name}.")
    summary = json.loads((folder / "summary.json").read_bytes())
    settings = json.loads((folder / "config.json").read_bytes())
    rounds = [json.loads(line) for line in (folder / "rounds.jsonl").read_bytes().splitlines()]

    attack = settings["attack"]
    window = (
        (max(1, attack["start"]), min(attack["stop"] or settings["rounds"], settings["rounds"])) if attack else None
    )
    titles = {"accuracy": "Accuracy", "asr": "Attack success rate"} if attack else {"accuracy": "Accuracy"}
    with np.load(folder / "triggers.npz") as pictures:
        named = [(*name.split("/"), figures.trigger(picture)) for name, picture in pictures.items()]
    page = _TEMPLATES.get_template("page.html").render(
        table=run_table(summary["runs"]),
        curves={title: figures.curve(rounds, measure, title, window) for measure, title in titles.items()},
        triggers=[(whose, summary["classes"][int(label)], times, uri) for whose, label, times, uri in named],
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
        versions=summary["versions"],
    )
    path = folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path
