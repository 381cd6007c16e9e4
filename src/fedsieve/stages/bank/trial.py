"""One round's investigation: which triggers to look for, and who answers to them."""

import math
import statistics
from dataclasses import replace

import torch
from torch import Tensor

from fedsieve.stages.bank import scoring
from fedsieve.stages.bank.candidate import Candidate
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.search import FAMILIES, search
from fedsieve.stages.bank.sketch import unit

_ALIKE = 0.04  # unrelated updates stay below this cosine
_MOST_ALIKE = 4
_AUDITS_KEPT = 15


class Trial:
    """Scores recent updates, this round's among them, against a growing list of candidates.

    Args:
        sketches: One for each recent update.
        trusted: Which of them no earlier round has flagged.
        fits: For each family, how well it has fitted audited updates. The trial adds to it.

    Attributes:
        scores: For each of `candidates`, a score for each update.
    """

    def __init__(
        self, lens: Lens, sketches: Tensor, trusted: Tensor, fits: dict[str, list[float]], false_alarm_rate: float
    ) -> None:
        self.candidates: list[Candidate] = []
        self.scores = torch.empty(0, len(sketches), dtype=torch.float64)
        self._lens = lens
        self._sketches = sketches
        self._whitened = unit(lens.whiten(sketches))
        self._label_scores = lens.label_scores(self._whitened).cpu()
        self._likeness = (self._whitened @ self._whitened.T).cpu().fill_diagonal_(0)
        self._trusted = trusted
        self._fits = fits
        self._false_alarm_rate = false_alarm_rate

    @property
    def threshold(self) -> float:
        # Early in a trial, count the candidates that are still to come.
        return scoring.threshold(self._false_alarm_rate, max(len(self.candidates), 30))

    @property
    def flagged(self) -> Tensor:
        return (self.scores > self.threshold).any(dim=0)

    def test(self, candidates: list[Candidate]) -> Tensor:
        """Score every update against more candidates. Returns the responses in deviations."""
        if not candidates:
            return self.scores[:0]
        lens = self._lens
        signatures = [lens.signature(c.apply(lens, lens.judging), c.label) for c in candidates]
        sources = [candidate.source.to(lens.judging) for candidate in candidates]
        cosines = (unit(lens.whiten(torch.stack(signatures + sources))) @ self._whitened.T).nan_to_num(0)
        responses, likenesses = cosines.double().cpu().chunk(2)
        clear = self._trusted & ~self.flagged
        rows, raw = [], []
        for candidate, response, likeness in zip(candidates, responses, likenesses, strict=True):
            deviations, size = scoring.deviations(response, clear & (likeness < 0.9))
            rows.append(scoring.scores(deviations, size, likeness, self._usual_fit(candidate.family)))
            raw.append(deviations)
        self.candidates += candidates
        self.scores = torch.cat([self.scores, torch.stack(rows)])
        return torch.stack(raw)

    def _usual_fit(self, family: str) -> float:
        prior = FAMILIES[family].usual_fit
        return max(prior, statistics.median([prior, *self._fits.get(family, [])]))

    def _labels(self, update: int) -> list[int]:
        """The likeliest target, and the next if it is close. With two classes it always is."""
        best = self._label_scores[update].topk(2)
        return best.indices[best.values >= 0.9 * best.values[0]].tolist()

    def _alike(self, update: int, label: int) -> list[int]:
        """Other updates that resemble this one and may have the same target."""
        aims = (self._label_scores.topk(2, dim=1).indices == label).any(dim=1)
        nearest = (self._likeness[update] * aims).topk(min(_MOST_ALIKE, len(aims)))
        return nearest.indices[nearest.values > _ALIKE].tolist()

    def look_for_spots(self, updates: list[int]) -> None:
        """The cheap search, on each of these updates that is not flagged yet."""
        open_cases = [update for update in updates if not self.flagged[update]]
        jobs = [(update, label) for update in open_cases for label in self._labels(update)]
        raw = self.test([search(self._lens, "spot", label, self._sketches[update]) for update, label in jobs])
        if jobs:
            self._note_fit("spot", statistics.median_low(float(row[job[0]]) for row, job in zip(raw, jobs, strict=True)))

    def pursue(self, updates: list[int], strangers: Tensor) -> None:
        """The costly searches, on the most suspect few of these updates.

        `strangers` tells, for each two updates, whether they came under different ids.
        """
        kinship = (self._likeness * strangers).amax(dim=1).clamp(0, 0.3)
        suspicion = 20 * kinship + self._label_scores.amax(dim=1) + self.scores[:, :].amax(dim=0).clamp(min=2) / 2
        waiting = sorted(updates, key=lambda update: -float(suspicion[update]))
        for _ in range(math.ceil(len(updates) / 5)):
            # Flagged updates come last: they only sharpen a trigger that is known.
            update = min(waiting, key=lambda update: bool(self.flagged[update]))
            waiting.remove(update)
            self._investigate(update)
        if caught := [update for update in waiting if self.flagged[update]]:
            self._investigate(caught[0], only_known=True)

    def _investigate(self, update: int, only_known: bool = False) -> None:
        known = self.candidates[int(self.scores[:, update].argmax())]
        labels = [known.label] if self.flagged[update] else self._labels(update)
        label = labels[int(torch.randint(len(labels), (), generator=self._lens.generator))]
        # A trigger fitted to its look-alikes tests an update better than one fitted to itself.
        members = self._alike(update, label)
        if self.flagged[update] or not members:
            members.append(update)
        source = self._sketches[members].mean(dim=0)
        families = [known.family] if only_known else ["overlay", "filter", *(["spot"] if members != [update] else [])]
        self.test([search(self._lens, f, label, source, self._lead(f, label, update)) for f in families])

    def _lead(self, family: str, label: int, update: int) -> Candidate | None:
        """A candidate to start from: one of this kind that the update already answers to somewhat."""
        fitting = [at for at, c in enumerate(self.candidates) if c.family == family and c.label == label]
        best = max(fitting, key=lambda at: float(self.scores[at, update]), default=None)
        usable = best is not None and self.scores[best, update] > 2 and not FAMILIES[family].locate
        return self.candidates[best] if usable and best is not None else None

    def audit(self, family: str) -> None:
        """Search a random trusted update, to learn how well this family fits honest ones."""
        clear = (self._trusted & ~self.flagged).nonzero().flatten()
        if len(clear):
            update = int(clear[torch.randint(len(clear), (), generator=self._lens.generator)])
            raw = self.test([search(self._lens, family, self._labels(update)[0], self._sketches[update])])
            self._note_fit(family, float(raw[0, update]))

    def _note_fit(self, family: str, fit: float) -> None:
        self._fits[family] = [*self._fits.get(family, []), fit][-_AUDITS_KEPT:]

    def best(self, count: int, updates: list[int]) -> list[Candidate]:
        """The candidates worth keeping, by how these updates and earlier ones scored on them."""
        latest = self.scores[:, updates].amax(dim=1).tolist()
        rated = [replace(c, evidence=max(0.9 * c.evidence, now)) for c, now in zip(self.candidates, latest, strict=True)]
        rated.sort(key=lambda candidate: -candidate.evidence)
        # Many versions of one trigger, or a flood of decoys for one label, must not push out the rest.
        labels = [candidate.label for candidate in rated]
        return [c for at, c in enumerate(rated) if labels[:at].count(c.label) < count // 2][:count]
