"""The trigger bank as a stage: what it remembers, its verdicts, and undoing what got in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Stage, require
from fedsieve.core.verdict import Decision, Verdict
from fedsieve.stages.bank import scoring
from fedsieve.stages.bank.candidate import Candidate
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.sketch import Sketcher, Whitener, matrices
from fedsieve.stages.bank.trial import Trial

_CALIBRATED = 25  # trusted updates
_FLAGGED_KEPT = 8
_FEWEST_SAMPLES = 8

Entry = dict[str, Any]


@dataclass(frozen=True)
class TriggerBank(Stage):
    """Recovers triggers from updates, and rejects the updates that teach one of them.

    Attributes:
        false_alarm_rate: The share of honest updates that may be rejected.
        memory: How many earlier accepted updates describe honest behaviour, and can be undone.
        size: How many candidate triggers are kept between rounds.
        undo: Take an accepted update back out of the global model once it answers to a trigger.
    """

    false_alarm_rate: float = 0.002
    memory: int = 30
    size: int = 10
    undo: bool = True

    def __post_init__(self) -> None:
        require(0 < self.false_alarm_rate < 0.5, "false_alarm_rate", self.false_alarm_rate, "between 0 and 0.5")
        require(self.memory >= _CALIBRATED, "memory", self.memory, f"at least {_CALIBRATED}")
        require(self.size >= 0, "size", self.size, "0 or more")

    def check(self, server: Server) -> None:
        server.images("The default recipe", _FEWEST_SAMPLES)
        if not matrices(server):
            raise ValueError("The default recipe needs a model with a linear or convolutional layer.")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        sketcher = Sketcher(context.server)
        entries: list[Entry] = context.state.setdefault("updates", [])
        fresh = {}
        for client in cohort:
            sketch = sketcher.of_delta(cohort.delta(client))
            if sketch.any():  # an update that changes nothing teaches nothing
                fresh[client] = len(entries)
                entries.append({"client": repr(client), "round": context.round, "sketch": sketch.bfloat16(), "flagged": False})
        trusted = torch.tensor([not entry["flagged"] for entry in entries], dtype=torch.bool)
        if trusted.sum() < _CALIBRATED:
            context.calibrating = True
            context.notes.append(f"The trigger bank is calibrating, with {int(trusted.sum())} of {_CALIBRATED} updates.")
        if not fresh or trusted.sum() <= scoring.FEWEST:
            return {}

        sketches = torch.stack([entry["sketch"] for entry in entries]).to(context.sent)
        lens = Lens(context, sketcher, Whitener(sketcher, sketches[trusted]))
        trial = Trial(lens, sketches, trusted, context.state.setdefault("fits", {}), self.false_alarm_rate)
        current = list(fresh.values())
        trial.test([Candidate(**stored) for stored in context.state.get("bank", [])])
        trial.look_for_spots(current)
        trial.audit("overlay" if context.round % 3 else "filter")
        trial.pursue(current, torch.tensor([[a["client"] != b["client"] for a in entries] for b in entries]))

        for entry, flagged in zip(entries, trial.flagged.tolist(), strict=True):
            entry["flagged"] |= flagged
        context.state["bank"] = [{**vars(c), "source": c.source.bfloat16()} for c in trial.best(self.size, current)]
        return {client: _verdict(lens, trial, position) for client, position in fresh.items()}

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        """Changes no update: notes what each is about to add to the model, and forgets old ones."""
        entries: list[Entry] = context.state["updates"]
        owed = [entry for entry in entries if entry["flagged"] and "pull" in entry]
        context.state["owed"] = [*context.state.get("owed", []), *(entry.pop("pull") for entry in owed)][-self.memory :]
        context.notes += [f"Client {e['client']}'s update of round {e['round']} answers to a trigger too." for e in owed]

        flagged = [entry for entry in entries if entry["flagged"]][-_FLAGGED_KEPT:]
        trusted = [entry for entry in entries if not entry["flagged"]][-self.memory :]
        context.state["updates"] = flagged + trusted
        if self.undo:
            entering = {repr(c): c for c in cohort if verdicts[c].decision != Decision.REJECTED}
            total = sum(cohort.counts[client] for client in entering.values())
            for entry in trusted:
                if entry["round"] == context.round and (client := entering.get(entry["client"])) is not None:
                    share = context.server.lr * cohort.counts[client] / total
                    entry["pull"] = (share * cohort.delta(client)[context.server.layout.parameters]).bfloat16()
        return {}

    def finalize(self, context: Context, weights: Tensor) -> Tensor:
        for pull in context.state.pop("owed"):
            weights[context.server.layout.parameters] -= pull
        return weights


def _verdict(lens: Lens, trial: Trial, position: int) -> Verdict:
    best = trial.scores[:, position].max(dim=0)
    score, candidate = float(best.values), trial.candidates[int(best.indices)]
    scores = {"trigger": score, "threshold": trial.threshold}
    if score <= trial.threshold:
        return Verdict(scores=scores)
    reason = (
        f"It teaches the model to give label {candidate.label} to images with a certain {candidate.family}: "
        f"its score is {score:.1f}, and honest updates stay below {trial.threshold:.1f}."
    )
    return Verdict(Decision.REJECTED, reason, scores, candidate.label, candidate.picture(lens))
