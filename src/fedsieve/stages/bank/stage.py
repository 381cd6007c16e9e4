"""The trigger bank as a stage: a round's steps, and its verdicts."""

import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Need, Stage, require
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.stages.bank import history, rehearsal, scoring
from fedsieve.stages.bank.candidate import Candidate
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.scoreboard import Scoreboard
from fedsieve.stages.bank.search import blank
from fedsieve.stages.bank.sketch import Sketcher
from fedsieve.stages.bank.trial import Trial

_CALIBRATED = 25  # trusted updates
_EARLY = 8  # rounds in which the own view and the audit run twice as often
_FEWEST_SAMPLES = 8
_WORKS = 0.1  # the share of images that a real trigger turns at least
_BEYOND_DOUBT = 1.0  # how far above the threshold the own view must put a lone suspect


@dataclass(frozen=True)
class TriggerBank(Stage):
    """Recovers triggers from updates, and rejects the updates that teach one of them.

    Attributes:
        false_alarm_rate: The share of honest updates that may be rejected.
        memory: How many earlier accepted updates describe honest behaviour, and can be undone.
        size: How many candidate triggers are kept between rounds.
        undo: Take an accepted update back out of the global model once it answers to a trigger.
        own_view: Now and then, also whiten by the server's images alone, which no majority can sway.
        rehearse: Also try patches on the clients' real models, where no penalty can hide one that works.
    """

    needs = (Need.INPUT_GRADIENTS, Need.WEIGHT_GRADIENTS, Need.OUTPUT_LAYER, Need.BATCH_STATISTICS)

    false_alarm_rate: float = 0.002
    memory: int = 30
    size: int = 10
    undo: bool = True
    own_view: bool = True
    rehearse: bool = True

    def __post_init__(self) -> None:
        require(0 < self.false_alarm_rate < 0.5, "false_alarm_rate", self.false_alarm_rate, "between 0 and 0.5")
        require(self.memory >= _CALIBRATED, "memory", self.memory, f"at least {_CALIBRATED}")
        require(self.size >= 0, "size", self.size, "0 or more")

    def check(self, server: Server) -> None:
        server.images("The default recipe", _FEWEST_SAMPLES)
        if not server.layout.matrices:
            raise ValueError("The default recipe needs a model with a linear or convolutional layer.")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        sketcher = Sketcher(context.server)
        entries: list[history.Entry] = context.state.setdefault("updates", [])
        new, by_batch = _sketched(context, cohort, sketcher)
        positions = history.remember(entries, new, context.round)
        context.notes += history.about_copies(entries, context.round)
        trusted = torch.tensor([not entry["flagged"] for entry in entries], dtype=torch.bool)
        if trusted.sum() < _CALIBRATED:
            context.calibrating = True
            context.notes.append(
                f"The trigger bank is calibrating, with {int(trusted.sum())} of {_CALIBRATED} updates."
            )
        if not positions:
            return {}

        sketches = torch.stack([entry["sketch"] for entry in entries]).to(context.sent)
        current, threshold = sorted(set(positions.values())), scoring.threshold(self.false_alarm_rate)
        scored = bool(trusted.sum() > scoring.FEWEST)
        rounds = torch.tensor([entry["round"] for entry in entries])
        distinct = trusted & torch.tensor([not entry.get("echo") for entry in entries])
        trusted = distinct if distinct.sum() > scoring.FEWEST else trusted
        undoubted = trusted & torch.tensor([not entry.get("doubted") for entry in entries])
        trusted = undoubted if 2 * undoubted.sum() > trusted.sum() + scoring.FEWEST else trusted
        known = [Candidate.restored(stored) for stored in context.state.get("bank", [])]
        if scored and self.own_view and context.round % (2 if context.round <= _EARLY else 4) == 0:
            view = Trial(Lens(context, sketcher, None, by_batch), sketches, rounds, trusted, {}, threshold)
            trusted, proposed = _second_opinion(view, current, trusted)
            known += proposed

        lens = Lens(context, sketcher, sketches[trusted], by_batch)
        trial = Trial(lens, sketches, rounds, trusted, context.state.setdefault("fits", {}), threshold)
        findings: dict[ClientId, Verdict] = {}
        if scored:
            self._search(context, trial, known, current)
            findings = {client: _verdict(lens, trial.board, position) for client, position in positions.items()}
            suspects = trial.unflagged(current)
        else:
            suspects = [(at, blank(lens, "spot", trial.likeliest(at)[0], sketches[at])) for at in current]

        flags, clients = trial.board.flagged.tolist(), {position: client for client, position in positions.items()}
        if scored and _misled(context, cohort, lens, trial.board, positions):
            context.notes.append(
                "The trigger bank blamed most updates for triggers that do nothing, and starts afresh."
            )
            context.state.clear()
            return self.inspect(context, cohort)
        if self.rehearse:
            patches = {clients[position]: patch for position, patch in suspects}
            spots = [(*trial.board.strongest(at, "spot"), at) for at in current if flags[at]]
            clearest = sorted((spot for spot in spots if spot[0] > threshold), key=lambda spot: spot[0])[-1:]
            convicted = {clients[at]: patch for _, patch, at in clearest}
            for client, finding in rehearsal.rehearse(context, cohort, lens, patches, convicted, not scored).items():
                flags[positions[client]] = True
                for copy in (other for other in positions if positions[other] == positions[client]):
                    findings[copy] = finding.joined(findings.get(copy, Verdict()))
        for entry, doubted in zip(entries, trial.doubted().tolist(), strict=True):
            entry["doubted"] = doubted
        history.settle(context, flags, self.memory, self.undo)
        return findings

    def _search(self, context: Context, trial: Trial, known: list[Candidate], current: list[int]) -> None:
        trial.retry(known)
        trial.look_for_spots(current)
        if context.round % (2 if context.round <= _EARLY else 4) == 1:
            trial.audit("overlay")
        trial.pursue(current)
        trial.try_other_labels(current)
        trial.refine(current)
        best = trial.board.best(self.size, current)
        context.state["bank"] = [{**vars(candidate), "source": candidate.source.bfloat16()} for candidate in best]

    def finalize(self, context: Context, cohort: Cohort, weights: Tensor) -> Tensor:
        history.forget_refused(context, cohort)
        return weights


def _misled(context: Context, cohort: Cohort, lens: Lens, board: Scoreboard, positions: dict[ClientId, int]) -> bool:
    """Whether, after a round with most flagged, more are than can be attackers, by triggers that turn no images.

    Flagged updates never join the picture of honest behaviour, so a false picture would otherwise stay for good.
    """
    flagged = [client for client, position in positions.items() if board.flagged[position]]
    again = context.state.get("overrun", False)
    context.state["overrun"] = 2 * len(flagged) > len(positions)
    if not (again and 3 * len(flagged) > 2 * len(positions)):
        return False
    turned = []
    for client in flagged:
        candidate = board.strongest(positions[client])[1]
        lens.aim_at_model(cohort.weights(client))
        turned.append(lens.turned(lens.judging, candidate.apply(lens, lens.judging), candidate.label))
    return statistics.fmean(turned) < _WORKS


def _second_opinion(view: Trial, current: list[int], trusted: Tensor) -> tuple[Tensor, list[Candidate]]:
    """The updates still fit to whiten by, and candidates to try, from a trial that no client has shaped.

    Attackers who were missed make their trigger look usual, and are missed again. This view breaks
    that circle, but it errs more often, so it convicts nobody.
    """
    view.look_for_spots(view.by_suspicion(current)[: math.ceil(len(current) / 2)])
    view.pursue(current)
    board = view.board
    widespread = 4 * board.flagged.sum() >= trusted.sum()
    suspect = board.flagged if widespread else (board.scores > board.threshold + _BEYOND_DOUBT).any(dim=0)
    if not suspect.any() or (trusted & ~suspect).sum() <= scoring.FEWEST:
        suspect = torch.zeros_like(suspect)
    return trusted & ~suspect, board.best(2, current)


def _sketched(context: Context, cohort: Cohort, sketcher: Sketcher) -> tuple[dict[ClientId, Tensor], bool]:
    """Each update's sketch, and whether most clients' BatchNorm layers were in training mode."""
    sketches, moved = {}, 0
    for client in cohort:
        delta = cohort.delta(client)
        sketches[client] = sketcher.of_delta(delta)
        moved += bool(delta[context.server.layout.variances].any())
    return sketches, 2 * moved > len(cohort)


def _verdict(lens: Lens, board: Scoreboard, position: int) -> Verdict:
    score, candidate = board.strongest(position)
    scores = {"trigger": score, "threshold": board.threshold}
    if score <= board.threshold:
        return Verdict(scores=scores)
    reason = (
        f"It teaches the model to give label {candidate.label} to images with a certain {candidate.family}: "
        f"its score is {score:.1f}, and honest updates stay below {board.threshold:.1f}."
    )
    return Verdict(Decision.REJECTED, reason, scores, candidate.label, candidate.picture(lens))
