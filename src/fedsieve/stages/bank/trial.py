"""One round's investigation: which triggers to look for, in which updates."""

import math
import statistics
from dataclasses import replace

import torch
from torch import Tensor

from fedsieve.stages.bank.candidate import Candidate
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.scoreboard import Scoreboard
from fedsieve.stages.bank.search import FAMILIES, blank, search
from fedsieve.stages.bank.sketch import TINY

_ALIKE = 0.04  # most unrelated updates stay below this cosine
_MOST_ALIKE = 5
_FLAT = 1.7  # a top label score under this many medians suggests Adam


class Trial:
    """Fills a `board` with candidates. An update is its position in `sketches`; `Scoreboard` explains the rest."""

    def __init__(
        self, lens: Lens, sketches: Tensor, trusted: Tensor, fits: dict[str, list[float]], threshold: float
    ) -> None:
        self._lens = lens
        whitened = lens.whiten(sketches)
        lengths = whitened.norm(dim=1, keepdim=True) + TINY
        self._sketches, self._whitened = sketches / lengths, whitened / lengths
        self._likeness = (self._whitened @ self._whitened.T).cpu().fill_diagonal_(0)
        energies = lens.label_energies(self._whitened)
        # A label that most updates dwell on may be hard, or the target of a majority: discount it by half.
        self._usual_energies = energies.mean(dim=0) + 1
        self._label_scores = energies / self._usual_energies
        self.board = Scoreboard(lens, self._whitened, trusted, fits, threshold)

    def retry(self, candidates: list[Candidate]) -> None:
        """Try candidates from earlier."""
        if candidates:
            sources = torch.stack([candidate.source for candidate in candidates]).to(self._whitened)
            self.board.add(candidates, self._lens.whiten(sources))

    def _search(self, jobs: list[tuple[str, int, list[int]]], tested: int | None = None) -> Tensor:
        """Fit and test a candidate for each (family, label, updates to fit it to). Returns responses in deviations."""
        found, targets = [], []
        for family, label, members in jobs:
            source = self._sketches[members].mean(dim=0)
            lead = None if tested is None else self._lead(family, label, tested)
            start = replace(lead, source=source) if lead else blank(self._lens, family, label, source)
            targets.append(self._whitened[members].mean(dim=0))
            found.append(search(self._lens, start, targets[-1]))
        return self.board.add(found, torch.stack(targets))

    def look_for_spots(self, updates: list[int]) -> None:
        """The cheap search, on each of these updates that is not flagged yet."""
        flagged = self.board.flagged
        if jobs := [("spot", k, [u]) for u in updates if not flagged[u] for k in _likeliest(self._label_scores[u])]:
            fits = [float(row[members]) for row, (*_, members) in zip(self._search(jobs), jobs, strict=True)]
            self.board.note_fit("spot", statistics.median_low(fits))

    def audit(self, family: str) -> None:
        """Search a random trusted update, to learn how well this family fits honest ones."""
        clear = self.board.clear.nonzero().flatten()
        if len(clear):
            update = int(clear[torch.randint(len(clear), (), generator=self._lens.generator)])
            deviations = self._search([(family, int(self._label_scores[update].argmax()), [update])])
            self.board.note_fit(family, float(deviations[0, update]))

    def pursue(self, updates: list[int]) -> None:
        """The costly searches, on the most suspect fifth of these updates."""
        # Attackers repeat one lesson, so they have several look-alikes, or at least a score that stands out.
        kinship = self._likeness.topk(3, dim=1).values.clamp(0, 0.15).mean(dim=1)
        highest = self.board.scores.amax(dim=0).clamp(min=0)
        suspicion = 20 * kinship + self._label_scores.amax(dim=1).log() + highest / 2
        waiting = sorted(updates, key=lambda update: -float(suspicion[update]))
        sharpened = False
        for _ in range(max(2, math.ceil(len(updates) / 5))):
            # One flagged update is worth a search, to sharpen its trigger.
            update = next((u for u in waiting if not (sharpened and self.board.flagged[u])), None)
            if update is None:
                break
            waiting.remove(update)
            sharpened |= bool(self.board.flagged[update])
            self._investigate(update)

    def _investigate(self, update: int) -> None:
        nearest = self._likeness[update].topk(_MOST_ALIKE)
        alike = nearest.indices[nearest.values > max(_ALIKE, 0.3 * float(nearest.values[0]))].tolist()
        if self.board.flagged[update]:
            known = self.board.strongest(update)[1]
            label, members = known.label, [update, *(other for other in alike if self.board.flagged[other])]
        else:
            shared = self._lens.label_energies(self._whitened[[update, *alike]].mean(dim=0, keepdim=True))[0]
            labels = _likeliest(shared / self._usual_energies)
            label = labels[int(torch.randint(len(labels), (), generator=self._lens.generator))]
            # A trigger fitted to its look-alikes tests an update better than one fitted to itself.
            members = alike or [update]
        self._search([(family, label, members) for family in FAMILIES], tested=update)

    def _lead(self, family: str, label: int, update: int) -> Candidate | None:
        """A candidate to start from: one of this kind that the update already answers to somewhat."""
        leads = [
            (float(score), candidate)
            for score, candidate in zip(self.board.scores[:, update], self.board.candidates, strict=True)
            if candidate.family == family and candidate.label == label and score > 0 and not FAMILIES[family].locate
        ]
        return max(leads, key=lambda lead: lead[0])[1] if leads else None


def _likeliest(label_scores: Tensor) -> list[int]:
    """One or two guesses at the target."""
    best = label_scores.topk(2)
    # Adam evens out the rows, and the target's large gradients leave its row the smallest.
    if best.values[0] < _FLAT * label_scores.median() and len(label_scores) > 2:
        return [int(label_scores.argmin()), int(best.indices[0])]
    return best.indices[best.values >= 0.9 * best.values[0]].tolist()  # with two classes, both
