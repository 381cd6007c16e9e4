"""`fedsieve scan`."""

import csv
import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fedsieve.cli import terminal

EXIT_CODES = {"clean": 0, "flagged": 1, "inconclusive": 3}
_MEANINGS = {
    "clean": "no update was flagged.",
    "flagged": "at least one update was refused or repaired.",
    "inconclusive": "nothing was flagged, but the defence could not judge everything at full strength.",
}


def scan(
    clients: Annotated[list[Path] | None, typer.Argument(help="The clients' checkpoints, or folders of them.")] = None,
    *,
    model: Annotated[str, Option(help="module:function that builds the model.")],
    broadcast: Annotated[Path, Option(help="What the clients were sent: a whole model, or a part.")],
    images: Annotated[Path | None, Option(help="A folder of about 100 images that the server holds.")] = None,
    mean: Annotated[str | None, Option(help="Each channel's mean, such as 0.485,0.456,0.406.")] = None,
    std: Annotated[str | None, Option(help="Each channel's deviation, such as 0.229,0.224,0.225.")] = None,
    size: Annotated[str | None, Option(help="Resize the images: 224, or height x width as in 240x320.")] = None,
    samples: Annotated[Path | None, Option(help="In place of images, a file of arrays, a table or texts.")] = None,
    columns: Annotated[str | None, Option(help="The table's columns to take, or names for an array's.")] = None,
    label: Annotated[str | None, Option(help="The column or array that holds the samples' labels.")] = None,
    tokenizer: Annotated[str | None, Option(help="A pretrained model's name or folder, or module:function.")] = None,
    length: Annotated[int, Option(min=2, help="The most tokens of a text.")] = 128,
    class_names: Annotated[str | None, Option(help="The classes in the model's order, such as ham,spam.")] = None,
    unrelated: Annotated[bool, Option("--unrelated", help="The samples are not from the task.")] = False,
    classes: Annotated[int | None, Option(min=2, help="For a model of the simulator's.")] = None,
    recipe: Annotated[str, Option(help="The defence.")] = "default",
    state: Annotated[Path, Option(help="Where the defence remembers earlier rounds.")] = Path("scan.state"),
    out: Annotated[Path | None, Option(help="Write the aggregate here.")] = None,
    next_: Annotated[Path | None, Option("--next", help="Write the next broadcast here, with any probe.")] = None,
    audit: Annotated[Path | None, Option(help="Add the verdicts to this audit log.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Judge one round of checkpoint files. Exit code: 0 clean, 1 flagged, 2 error, 3 inconclusive."""
    with terminal.as_command():
        if not clients and not next_:
            raise ValueError("Name the clients' checkpoints, or their folder.")
        if images and not (mean and std):
            raise ValueError("--images needs the model's --mean and --std. With no normalisation they are 0s and 1s.")
        if images and samples:
            raise ValueError("Give --images or --samples, not both.")
        if samples and (mean or std or size):
            raise ValueError("--mean, --std and --size are for --images. --samples must be as the model takes them.")
        from fedsieve import scan
        from fedsieve.defense import Defense
        from fedsieve.simulation.data.sample_files import SampleFile, load_tokenizer
        from fedsieve.simulation.data.samples import Inputs

        places, remarks, recipe = scan.Places(broadcast, state, audit, out, next_), scan.Remarks(), recipe.lower()
        places.check({})
        given: dict[str, Any] = {"classes": _names(class_names), "tokenizer": tokenizer and load_tokenizer(tokenizer)}
        held, labelled = "ood" if unrelated else "samples", recipe == "fltrust"
        if images:
            inputs = Inputs(images, _numbers("--mean", mean), _numbers("--std", std), _size(size))
            given[held], given["labels"] = inputs.read(labelled, remarks.notes.append, remarks.skip)
        elif samples:
            found = SampleFile(samples, _names(columns), label, given["tokenizer"], length).read(remarks.notes.append)
            given |= {held: found.samples, "columns": found.columns}
            given["labels"] = found.numbered_labels(given["classes"]) if labelled else None
        module = scan.build_model(model, given.get(held), classes)
        scanner = scan.Scanner(module, Defense(module, recipe, **given), places, remarks)

        findings, outputs = None, {}
        with scanner.lock:
            files = scanner.clients(clients or [])
            weights = scanner.broadcast()
            if clients:
                findings, weights = scanner.judge(weights, files)
            if out and findings and findings["round"]:
                outputs[out] = weights
            if next_:
                outputs[next_] = scanner.prepare(weights)
            scanner.commit(outputs)
    if not findings:
        for remark in (*remarks.notes, *(f"Skipped {entry.path}: {entry.reason}." for entry in remarks.skipped)):
            terminal.complain(remark)
    else:
        findings = remarks.added_to(findings)
        (_print_json if as_json else _print_table)(findings)
        raise typer.Exit(EXIT_CODES[findings["status"]])


def _names(text: str | None) -> list[str] | None:
    """A name that holds a comma is put in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))] if text else None


def _numbers(option: str, text: str | None) -> list[float]:
    try:
        return [float(part) for part in (text or "").strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"{option} must be numbers with commas between them, not {text!r}.") from None


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = [int(side) if side.strip().isdecimal() else 0 for side in re.split("[xX×,]", text)]
    if len(sides) > 2 or not all(1 <= side <= 1024 for side in sides):
        raise ValueError(f"--size must be like 224, or height x width like 240x320, from 1 to 1024; not {text!r}.")
    return sides[0], sides[-1]


def _print_json(findings: dict[str, Any]) -> None:
    typer.echo(json.dumps(findings, indent=2))


def _print_table(findings: dict[str, Any]) -> None:
    if rows := [[v["client"], v["decision"], v["reason"]] for v in findings["verdicts"]]:
        terminal.show([["Client", "Decision", "Reason"], *rows], names=3)
    for entry in findings["skipped"]:
        doubt = " It may be a client's." if entry["maybe_client"] else ""
        terminal.say(f"Skipped {entry['path']}: {entry['reason']}.{doubt}")
    for note in (*findings["notes"], *findings["alarms"]):
        terminal.say(note)
    terminal.say(f"{findings['status'].capitalize()}: {_MEANINGS[findings['status']]}")
