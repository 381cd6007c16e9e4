"""The trigger bank as a stage: a round's steps, and its verdicts."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedsieve.core import ledger
from fedsieve.core.cohort import Cohort
from fedsieve.core.geometry import unit
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.spaces.base import Space
from fedsieve.stages.bank.board import Board
from fedsieve.stages.bank.hunts import Hunts
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.records import Records, Update
from fedsieve.stages.bank.sketch import Sketcher
from fedsieve.stages.bank.trial import Model, Trial

HUNTS = ("novelty", "suspect", "sum", "sequel", "rehearsal")
_CALIBRATED = 25  # unflagged updates
_FEWEST_SAMPLES = 8
_FLAGGED_KEPT = 8
_PEAKS_KEPT = 200
_COPY = 0.9999  # a cosine


@dataclass(frozen=True)
class TriggerBank(Stage):
    """Recovers triggers from updates, and rejects the updates that teach one of them.

    Attributes:
        false_alarm_rate: The share of honest updates that may be rejected or undone.
        memory: How many earlier accepted updates describe honest behaviour, and can be undone.
        size: How many candidate triggers are kept between rounds.
        undo: Take an accepted update back out of the global model once it answers to a trigger.
        hunts: A round's searches, in order. Each of `HUNTS` may come any number of times.
    """

    needs = (Need.INPUT_GRADIENTS, Need.WEIGHT_GRADIENTS, Need.OUTPUT_LAYER)

    false_alarm_rate: float = 0.002
    memory: int = 30
    size: int = 4
    undo: bool = True
    hunts: tuple[str, ...] = ("novelty", *HUNTS)

    def __post_init__(self) -> None:
        require(0 < self.false_alarm_rate < 0.5, "false_alarm_rate", self.false_alarm_rate, "between 0 and 0.5")
        require(self.memory >= _CALIBRATED, "memory", self.memory, f"at least {_CALIBRATED}")
        require(self.size >= 0, "size", self.size, "0 or more")
        known = set(self.hunts) <= set(HUNTS) and bool(set(self.hunts) - {"sequel"})
        require(known, "hunts", self.hunts, f"names from {HUNTS}, and not 'sequel' alone")

    def check(self, server: Server) -> None:
        server.examples("The default recipe", _FEWEST_SAMPLES)

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        records, sketcher = Records.of(context.state), Sketcher(context.server)
        places = _remember(context, records, {client: sketcher.of_delta(cohort.delta(client)) for client in cohort})
        if (count := sum(not update.flagged for update in records.recent)) < _CALIBRATED:
            context.calibrating = True
            context.notes.append(f"The trigger bank is calibrating, with {count} of {_CALIBRATED} updates.")
        if not places:
            return {}

        lens = Lens(context.server, context.sent, sketcher, context.generator())
        models = {at: Model(partial(cohort.weights, client), cohort.norm(client)) for client, at in places.items()}
        trial = Trial(lens, board := Board(records, self.false_alarm_rate), models)
        for candidate in records.candidates:
            trial.test(candidate)
        hunts = Hunts(trial)
        for name in self.hunts:
            getattr(hunts, name)()

        trial.gauge()
        board.close()
        records.candidates = board.best(self.size)
        self._settle(context, records, board)
        records.into(context.state)
        return {client: _verdict(board, at, lens.space) for client, at in places.items()}

    def _settle(self, context: Context, records: Records, board: Board) -> None:
        """Have the newly flagged updates undone, and forget the oldest."""
        for update, score in zip(records.recent, board.scores.max(axis=0).tolist(), strict=True):
            update.score = max(update.score, score)
            if score > board.threshold and not update.flagged:
                update.flagged = True
                if not (self.undo and context.ledger.convict(update.key)) and update.round < context.round:
                    context.notes.append(
                        f"The update of client {update.client} in round {update.round} answers to a trigger, "
                        "and stays as it is: the weights hold no known share of it."
                    )
        flagged, clear = ([update for update in records.recent if update.flagged == wanted] for wanted in (True, False))
        leaving = flagged[:-_FLAGGED_KEPT] + clear[: -self.memory]
        records.peaks = [*records.peaks, *(update.peaks for update in leaving)][-_PEAKS_KEPT:]
        records.recent = flagged[-_FLAGGED_KEPT:] + clear[-self.memory :]
        context.ledger.watch(update.key for update in clear[-self.memory :] if self.undo)

    def finalize(self, context: Context, cohort: Cohort, weights: Tensor) -> Tensor:
        """What another stage refused in this round is no picture of honest behaviour."""
        records, entered = Records.of(context.state), {ledger.key(context.round, repr(client)) for client in cohort}
        records.recent = [u for u in records.recent if u.round < context.round or u.flagged or u.key in entered]
        records.into(context.state)
        return weights


def _remember(context: Context, records: Records, sketches: dict[ClientId, Tensor]) -> dict[ClientId, int]:
    """Add the round's updates, and return their places. Ordering them by content keeps ids out of the draws."""
    # An update that changes nothing teaches nothing.
    if not (clients := sorted((c for c in sketches if sketches[c].any()), key=lambda c: float(sketches[c].sum()))):
        return {}
    first, recent = len(records.recent), records.recent
    recent += [Update(repr(client), context.round, sketches[client].bfloat16()) for client in clients]
    stacked = unit(torch.stack([update.sketch for update in recent]).to(context.sent))
    originals, copies = (stacked[first:] @ stacked.T > _COPY).int().argmax(dim=1).tolist(), defaultdict(list)
    for update, original in zip(recent[first:], originals, strict=True):
        update.copy_of = recent[original].sender
        copies[original].append(update.client)
    context.notes += [
        f"Clients {', '.join(sorted(group))} sent identical uploads. "
        "Unless they collude, one model was shared among them, as by state_dict() with no copy."
        for group in copies.values()
        if len(group) > 1
    ]
    return {client: first + at for at, client in enumerate(clients)}


def _verdict(board: Board, update: int, space: Space) -> Verdict:
    column, threshold = board.scores[:, update].tolist(), board.threshold
    scores = {"trigger": max(column), "threshold": threshold}
    convicting = [(score, test) for score, test in zip(column, board.tests, strict=True) if score > threshold]
    if not convicting:
        return Verdict(scores=scores)
    _, test = max(convicting, key=lambda pair: (not pair[1].candidate.wide, pair[0]))  # a narrow trigger tells most
    if test.gains is not None:
        scores["gain"] = float(test.gains[test.among == update][0])
    label, trigger = test.candidate.label, test.candidate.trigger
    reason = (
        f"It teaches the model to give {space.server.terms.label(label)} to {space.described(trigger)}: "
        f"its score is {scores['trigger']:.1f}, and honest updates stay below {threshold:.1f}."
    )
    return Verdict(Decision.REJECTED, reason, scores, label, space.shown(trigger))
