"""One round's investigation: which triggers to look for, and who answers to them."""

import math
import statistics
from dataclasses import replace

import torch
from torch import Tensor

from fedsieve.stages.bank import scoring
from fedsieve.stages.bank.candidate import Candidate
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.search import FAMILIES, blank, search
from fedsieve.stages.bank.sketch import TINY, unit

_ALIKE = 0.04  # most unrelated updates stay below this cosine
_MOST_ALIKE = 6
_FITS_KEPT = 15
_PLACEBOS = 10
_FLAT = 1.7
_CONFIRMED = 0.3  # how far above the threshold a candidate's evidence must be


class Trial:
    """Scores recent updates, this round's among them, against a growing list of candidates.

    Args:
        sketches: One for each recent update.
        trusted: Which of them no earlier round has flagged.
        fits: For each family, how well it has fitted honest updates. The trial adds to it.

    Attributes:
        scores: For each of `candidates`, a score for each update.
    """

    def __init__(
        self, lens: Lens, sketches: Tensor, trusted: Tensor, fits: dict[str, list[float]], threshold: float
    ) -> None:
        self.threshold = threshold
        self.candidates: list[Candidate] = []
        self.scores = torch.empty(0, len(sketches), dtype=torch.float64)
        self._strict = self.scores
        self._lens = lens
        whitened = lens.whiten(sketches)
        lengths = whitened.norm(dim=1, keepdim=True) + TINY
        self._sketches, self._whitened = sketches / lengths, whitened / lengths
        self._likeness = (self._whitened @ self._whitened.T).cpu().fill_diagonal_(0)
        self._trusted = trusted
        self._fits = fits
        self._spreads: list[float] = []
        self._touchiness: dict[int, Tensor] = {}
        energies = lens.label_energies(self._whitened)
        # A label that most updates dwell on may be hard, or the target of a majority: discount it by half.
        self._usual_energies = energies.mean(dim=0) + 1
        self._label_scores = energies / self._usual_energies

    @property
    def flagged(self) -> Tensor:
        return (self.scores > self.threshold).any(dim=0)

    def retry(self, candidates: list[Candidate]) -> None:
        """Score every update against candidates from earlier."""
        if candidates:
            self._test(candidates, self._lens.whiten(torch.stack([c.source for c in candidates]).to(self._whitened)))

    def _search(self, jobs: list[tuple[str, int, list[int]]], tested: int | None = None) -> Tensor:
        """Fit and test a candidate for each (family, label, updates to fit it to). Returns responses in deviations."""
        found, targets = [], []
        for family, label, members in jobs:
            source = self._sketches[members].mean(dim=0)
            lead = None if tested is None else self._lead(family, label, tested)
            start = replace(lead, source=source) if lead else blank(self._lens, family, label, source)
            targets.append(self._whitened[members].mean(dim=0))
            found.append(search(self._lens, start, targets[-1]))
        return self._test(found, torch.stack(targets)) if jobs else self.scores[:0]

    def _cosines(self, whitened: Tensor) -> Tensor:
        return (unit(whitened) @ self._whitened.T).nan_to_num(0).double().cpu()

    def _test(self, candidates: list[Candidate], sources: Tensor) -> Tensor:
        clear, lens = self._trusted & ~self.flagged, self._lens
        if clear.sum() < scoring.FEWEST:
            clear = self._trusted
        signatures = torch.stack([lens.signature(c.apply(lens, lens.judging), c.label) for c in candidates])
        responses, likenesses = self._cosines(lens.whiten(signatures)), self._cosines(sources)
        nulls = [scoring.Null.of(r[clear], likeness[clear]) for r, likeness in zip(responses, likenesses, strict=True)]
        self._spreads += [null.spread for null in nulls]
        nulls = [null.tempered(statistics.median(self._spreads)) for null in nulls]
        deviations = torch.stack([(r - null.mean) / null.spread for r, null in zip(responses, nulls, strict=True)])
        strict, scores = [], []
        for candidate, own, null, likeness in zip(candidates, deviations, nulls, likenesses, strict=True):
            strict.append(self._scores(candidate, own, null, likeness, FAMILIES[candidate.family].tries))
            # A trigger that has just convicted is no guess among many, and resembling its source is no excuse.
            confirmed = candidate.evidence > self.threshold + _CONFIRMED
            scores.append(self._scores(candidate, own, null, likeness / 2, 3) if confirmed else strict[-1])
        self._strict, self.scores = (
            torch.cat([self._strict, torch.stack(strict)]),
            torch.cat([self.scores, torch.stack(scores)]),
        )
        self.candidates += candidates
        return deviations

    def _scores(
        self, candidate: Candidate, deviations: Tensor, null: scoring.Null, likeness: Tensor, tries: int
    ) -> Tensor:
        prior, label = FAMILIES[candidate.family].usual_fit, candidate.label
        fit = max(prior, statistics.median([prior, *self._fits.get(candidate.family, [])]))
        scores = scoring.scores(deviations, null.size, likeness, fit, tries)
        if scores.max() <= self.threshold:
            return scores
        if label not in self._touchiness:
            placebos = self._lens.whiten(self._lens.placebos(label, _PLACEBOS))
            self._touchiness[label] = scoring.touchiness(self._cosines(placebos))
        return scoring.scores(deviations / self._touchiness[label], null.size, likeness, fit, tries).minimum(scores)

    def look_for_spots(self, updates: list[int]) -> None:
        """The cheap search, on each of these updates that is not flagged yet."""
        jobs = [("spot", k, [u]) for u in updates if not self.flagged[u] for k in _likeliest(self._label_scores[u])]
        if fits := [float(row[members]) for row, (*_, members) in zip(self._search(jobs), jobs, strict=True)]:
            self._note_fit("spot", statistics.median_low(fits))

    def audit(self, family: str) -> None:
        """Search a random trusted update, to learn how well this family fits honest ones."""
        clear = (self._trusted & ~self.flagged).nonzero().flatten()
        if len(clear):
            update = int(clear[torch.randint(len(clear), (), generator=self._lens.generator)])
            deviations = self._search([(family, int(self._label_scores[update].argmax()), [update])])
            self._note_fit(family, float(deviations[0, update]))

    def _note_fit(self, family: str, fit: float) -> None:
        self._fits[family] = [*self._fits.get(family, []), fit][-_FITS_KEPT:]

    def pursue(self, updates: list[int]) -> None:
        """The costly searches, on the most suspect fifth of these updates."""
        # Attackers repeat one lesson, so they have several look-alikes, or at least a score that stands out.
        kinship = self._likeness.topk(3, dim=1).values.clamp(0, 0.15).mean(dim=1)
        suspicion = 20 * kinship + self._label_scores.amax(dim=1).log() + self.scores.amax(dim=0).clamp(min=0) / 2
        waiting = sorted(updates, key=lambda update: -float(suspicion[update]))
        sharpened = False
        for _ in range(max(2, math.ceil(len(updates) / 5))):
            # One flagged update is worth a search, to sharpen its trigger.
            update = next((u for u in waiting if not (sharpened and self.flagged[u])), None)
            if update is None:
                break
            waiting.remove(update)
            sharpened |= bool(self.flagged[update])
            self._investigate(update)

    def _investigate(self, update: int) -> None:
        nearest = self._likeness[update].topk(_MOST_ALIKE - 1)
        alike = nearest.indices[nearest.values > max(_ALIKE, 0.3 * float(nearest.values[0]))].tolist()
        if self.flagged[update]:
            known = self.candidates[int(self.scores[:, update].argmax())]
            label, members = known.label, [update, *(other for other in alike if self.flagged[other])]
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
            for score, candidate in zip(self.scores[:, update], self.candidates, strict=True)
            if candidate.family == family and candidate.label == label and score > 0 and not FAMILIES[family].locate
        ]
        return max(leads, key=lambda lead: lead[0])[1] if leads else None

    def best(self, count: int, updates: list[int]) -> list[Candidate]:
        """The candidates worth keeping, by how these updates and earlier ones scored on them."""
        # Strict scores, so that one false conviction cannot keep itself alive.
        latest = self._strict[:, updates].amax(dim=1).tolist()
        rated = [
            replace(c, evidence=max(0.95 * c.evidence, now)) for c, now in zip(self.candidates, latest, strict=True)
        ]
        rated.sort(key=lambda candidate: -candidate.evidence)
        # Many versions of one trigger, or a flood of decoys for one label, must not push out the rest.
        kinds = [(candidate.label, candidate.family) for candidate in rated]
        return [c for at, c in enumerate(rated) if kinds[:at].count(kinds[at]) < 2][:count]


def _likeliest(label_scores: Tensor) -> list[int]:
    """One or two guesses at the target."""
    best = label_scores.topk(2)
    # Adam evens out the rows, and the target's large gradients leave its row the smallest.
    if best.values[0] < _FLAT * label_scores.median() and len(label_scores) > 2:
        return [int(label_scores.argmin()), int(best.indices[0])]
    return best.indices[best.values >= 0.9 * best.values[0]].tolist()  # with two classes, both
