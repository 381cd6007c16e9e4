"""`fedsieve run` and `fedsieve report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsieve.cli import terminal
from fedsieve.report.measures import run_table


def run(
    file: Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", help="Without it: the built-in demo.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the results. Without it: one under runs/.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="In place of the file's seed.")] = None,
) -> None:
    """Simulate one scenario under each listed defence."""
    from fedsieve.simulation import config

    with terminal.as_command():
        scenario = config.load(file or config.DEMO)
        if seed is not None:
            scenario = scenario.model_copy(update={"seed": seed})
        from fedsieve.simulation.folder import simulate

        with terminal.progress_bar() as bar:
            tasks = {name: bar.add_task(name, total=scenario.rounds) for name in scenario.defenses}
            folder = simulate(scenario, out, lambda record: bar.advance(tasks[record["defense"]]))
        terminal.show(run_table(json.loads((folder / "summary.json").read_bytes())["runs"]))
    report(folder)


def report(folder: Annotated[Path, typer.Argument(help="A finished run's folder.")]) -> None:
    """Write report.html for a run."""
    from fedsieve.report import page

    with terminal.as_command():
        terminal.say(f"Report: {page.write(folder)}")
