"""Where a round spends its searches. Each hunt fits a narrow trigger and a wide one."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsieve.core.geometry import unit
from fedsieve.stages.bank.null import Floats
from fedsieve.stages.bank.search import search
from fedsieve.stages.bank.sketch import TINY
from fedsieve.stages.bank.trial import Trial

ALONE = 0.3  # what a lesson counts for as long as no other client shares it
GREED = 6  # the power of a hint that gives its odds: the best are likely to be drawn, and none is safe
_LEADS_KEPT = 4
_LABELS_COMPARED = 256


class Hunts:
    """They follow hints: for each update and label, how much it dwells on the label as other clients' updates do."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._board, self._lens = trial, trial.board, trial.lens
        self._places = np.arange(len(trial.whitened))
        self._new = np.isin(self._places, list(trial.models))
        lessons = trial.lens.lessons(trial.whitened)
        labels = lessons.square().sum(dim=2).amax(dim=0).argsort(descending=True)[:_LABELS_COMPARED]
        self._labels, lessons = labels.tolist(), lessons[:, labels]
        self._hints = self._shared(lessons)
        earlier = lessons[torch.from_numpy(~self._new & ~self._board.proven)]
        self._news = self._shared(_unexplained(lessons, earlier)) * self._new[:, None]

    def novelty(self) -> None:
        """Search the update that teaches most that no earlier round did, as the first of an attack does."""
        for wide in (False, True):
            update, label = self._lead("novelty", self._news)
            self._afresh(label, wide, 1.0 * (self._places == update))

    def suspect(self) -> None:
        """Search one update, so that the trigger is a fair test of all others."""
        for wide in (False, True):
            update, label = self._lead(f"suspect {wide:d}", self._hints)
            self._afresh(label, wide, 1.0 * (self._places == update))

    def sum(self) -> None:
        """Search the sum of the updates that dwell on a label, for a lesson too faint in any one."""
        for wide in (False, True):
            _, label = self._lead(f"suspect {wide:d}", self._hints)
            self._afresh(label, wide, self._hints[:, self._labels.index(label)] ** 2 * ~self._board.proven + TINY)

    def sequel(self) -> None:
        """Go on with the triggers that several updates answer to most, in the sum of those updates."""
        trial, board = self._trial, self._board
        for wide in (False, True):
            if rows := [at for at, test in enumerate(board.tests) if test.candidate.wide == wide]:
                at = max(rows, key=lambda at: np.sort(board.scores[at])[-4:-1].sum())
                # No one update leads: a trigger that goes on fitting one would in the end convict it.
                weights = np.minimum(board.scores[at], np.sort(board.scores[at])[-3:][0]).clip(min=1e-6) ** 2
                known = board.tests[at].candidate
                trigger = search(self._lens, known.label, known.trigger, trial.target(weights), resumed=True)
                better = trial.candidate(known.label, trigger, weights)
                earlier = [client for client in known.clients if client in board.clients]
                trial.test(replace(better, clients=sorted({*better.clients, *earlier})), new=True)

    def rehearsal(self) -> None:
        """Search a client's real model. An attacker can train a cosine to zero, but its trigger must still work."""
        trial, lens, board = self._trial, self._lens, self._board
        update, label = self._lead("rehearsal", np.maximum(self._news, self._hints), self._new)
        jobs = [(update, label, lens.space.start(wide), False) for wide in (False, True)]
        if board.tests:
            # A trigger that cosines led to may do little until it is sharpened in a model that answers to it.
            scores = np.where(self._new, board.scores, -np.inf)
            at, update = divmod(int(scores.argmax()), len(self._new))
            jobs.append((update, board.tests[at].candidate.label, board.tests[at].candidate.trigger, True))
        found = []
        for update, label, start, resumed in jobs:
            lens.aim_at_model(trial.models[update].weights())
            trigger = search(lens, label, start, None, resumed)
            found.append(trial.candidate(label, trigger, 1.0 * (self._places == update)))
        trial.test_in_models(found, [update for update, *_ in jobs])

    def _afresh(self, label: int, wide: bool, weights: Floats) -> None:
        trigger = search(self._lens, label, self._lens.space.start(wide), self._trial.target(weights))
        self._trial.test(self._trial.candidate(label, trigger, weights), new=True)

    def _lead(self, hunt: str, hints: Floats, among: NDArray[np.bool_] | bool = True) -> tuple[int, int]:
        """Draw an update and a label. Poisoned updates, and the labels lately drawn for this hunt, come last."""
        lately = self._board.records.measured.get(f"{hunt} labels", [])
        odds = hints * np.where(self._board.proven, 0.01, 1)[:, None] / [1 + lately.count(k) / 2 for k in self._labels]
        odds = ((odds / (odds.max() + TINY)) ** GREED + TINY) * np.reshape(among, (-1, 1))
        drawn = torch.multinomial(torch.from_numpy(odds.flatten()), 1, generator=self._lens.generator)
        update, column = divmod(int(drawn), len(self._labels))
        self._board.records.note(f"{hunt} labels", [self._labels[column]], _LEADS_KEPT)
        return update, self._labels[column]

    def _shared(self, lessons: Tensor) -> Floats:
        lessons, clients = unit(lessons.flatten(1)).view(lessons.shape), self._board.clients
        worth = lessons.new_tensor(np.where(clients[:, None] == clients, ALONE, 1))
        hints = []
        for lesson in lessons.unbind(1):
            products = lesson @ lesson.T * worth
            nearest = products.clone().fill_diagonal_(0).topk(min(2, len(clients))).values
            hints.append(products.diagonal() + nearest.clamp(min=0).mean(dim=1))
        return torch.stack(hints, dim=1).double().cpu().numpy()


def _unexplained(lessons: Tensor, earlier: Tensor) -> Tensor:
    """What is left of each label's lessons after a ridge regression on earlier ones."""
    new, old = lessons.transpose(0, 1), earlier.transpose(0, 1)
    gram = old @ old.mT
    ridge = (gram.diagonal(dim1=1, dim2=2).mean(dim=1) + 1e-12)[:, None, None] * torch.eye(len(earlier)).to(gram)
    return (new - torch.linalg.solve(gram + ridge, old @ new.mT).mT @ old).transpose(0, 1)
