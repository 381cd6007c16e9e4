"""Every recent update's score on every trigger that a round has tested."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsieve.stages.bank import null
from fedsieve.stages.bank.null import Floats
from fedsieve.stages.bank.records import Candidate, Records

USUAL_FIT = {False: 2.5, True: 6.0}  # deviations that a narrow or wide search draws from an honest update, at first
WIDE = 0.8  # honest updates answer to wide triggers with a heavier tail
FADE = 0.9  # of evidence, a round
VOUCHES = 3  # rounds for which a conviction on its own evidence helps to prove triggers; then a false one dies out
_PROOF = 0.002  # a laxer false-alarm rate convicts more updates, but proves no more triggers
_FITS_KEPT = 30


class Test(NamedTuple):
    """How some updates answered to a candidate. An update is its place in `records.recent`.

    Attributes:
        view: What a response is.
        likeness: Each one's cosine with the candidate's source.
        chance, honest: The spread of responses to expect, and the least share of updates to take for honest.
        gains: In logits, if the real models were asked.
    """

    candidate: Candidate
    view: str
    among: NDArray[np.intp]
    responses: Floats
    likeness: Floats
    chance: float
    honest: float
    gains: Floats | None = None


class Board:
    """`scores` has a row for each of `tests`, and a column for each update."""

    def __init__(self, records: Records, rate: float) -> None:
        self.records, self.threshold = records, null.threshold(rate)
        self._proof = null.threshold(min(rate, _PROOF))
        self.clients = np.array([update.sender for update in records.recent])
        self._earlier = np.array([update.score for update in records.recent])
        self._new = np.array([update.round == records.recent[-1].round for update in records.recent])
        self._peaks = [*records.peaks, *(update.peaks for update in records.recent if update.peaks)]
        lately = records.recent[-1].round - VOUCHES
        self._witnesses = [update.peaks if update.round >= lately else {} for update in records.recent]
        self._fits = dict(records.measured)
        self._clear_board()

    def _clear_board(self) -> None:
        self.tests: list[Test] = []
        self.scores = np.zeros((0, len(self.clients)))
        self._explained = np.zeros(len(self.clients))

    @property
    def proven(self) -> NDArray[np.bool_]:
        """The updates that are poisoned beyond doubt, whatever the threshold."""
        return np.maximum(self._earlier, self.scores.max(axis=0, initial=0)) > self._proof

    def clear(self, likeness: Floats, among: NDArray[np.intp] | slice = slice(None)) -> NDArray[np.bool_]:
        """The updates that can show what is honest: neither poisoned, nor a trigger's source or a copy of it."""
        return ~self.proven[among] & (likeness < 0.95)

    def add(self, test: Test, fit: float | None) -> None:
        """Score a test for now. `fit` is how a new candidate's source answered, which shows what searches achieve."""
        clear = self.clear(test.likeness, test.among)
        spread, excess, _ = self._score(test)
        # A trigger that stands out may be a backdoor's, and is no measure of honest fits.
        if fit is not None and excess.max() < null.GAP and clear.any():
            usual = float(np.square(test.responses[clear]).mean() ** 0.5)
            self.records.note(f"{test.view} fits {test.candidate.wide:d}", [fit / spread], _FITS_KEPT)
            self.records.note(f"{test.view} spreads {test.candidate.wide:d}", [usual], _FITS_KEPT)

    def close(self) -> None:
        """Score all tests anew, the clearest first, so that what those expose sways no other."""
        tests = [self.tests[at] for at in np.argsort(-self.scores.max(axis=1), kind="stable")]
        self._clear_board()
        for test in tests:
            for at, peak in zip(test.among, self._score(test)[2].tolist(), strict=True):
                self.records.recent[at].reach(str(test.candidate.label), peak)

    def _score(self, test: Test) -> tuple[float, Floats, Floats]:
        """Add a row. Returns the honest spread, and the scores after two of the steps."""
        candidate, among, label = test.candidate, test.among, str(test.candidate.label)
        clients, clear = self.clients[among], self.clear(test.likeness, among)
        # Honest clients begin to learn a class at about the same time, so this round must bear the spread out.
        pools = (clear, clear.sum()), (clear & self._new[among], self._new.sum())
        spread = max(null.spread(test.responses[p], clients[p], test.chance, test.honest * size) for p, size in pools)
        fits, own = self._fits.get(f"{test.view} fits {candidate.wide:d}", []), np.isin(clients, candidate.clients)
        (noise,) = self.records.measured.get(f"{test.view} noise", [0])
        guess = USUAL_FIT[candidate.wide] * max(1, noise / USUAL_FIT[True])
        excess = null.excess(test.responses / spread, test.likeness, own, fits, guess)
        deviations = test.responses / spread * WIDE**candidate.wide
        # An update that another trigger explains far better lends this one no weight.
        telling = null.SWAY * deviations > self._explained[among]
        peaks = null.corroborated(excess * telling, clients) * WIDE**candidate.wide
        usual = null.unrest([max([0.0, *(old[k] for k in old if k != label)]) for old in self._peaks])
        # A calm federation shows that its clients fit their own triggers little, not that rare oddities are absent.
        unrest = np.where(own, usual, max(1, usual))
        vouching = telling & np.array([witness.get(label, 0) > self._proof for witness in self._witnesses])[among]
        proven = np.where(vouching, deviations, peaks) / unrest > self._proof
        scores = np.zeros(len(self.clients))
        scores[among] = null.settled(peaks / unrest, deviations / unrest, proven, clients, self._proof)
        self._explained[among] = np.maximum(self._explained[among], deviations * (scores[among] > self._proof))
        self.tests.append(test)
        self.scores = np.vstack([self.scores, scores])
        return spread, excess, peaks

    def best(self, count: int) -> list[Candidate]:
        """The candidates with most evidence. Many versions of one, or many decoys for a label, must not oust others."""
        latest = zip(self.tests, self.scores[:, self._new].max(axis=1).tolist(), strict=True)
        rated = (replace(test.candidate, evidence=max(FADE * test.candidate.evidence, now)) for test, now in latest)
        ranked = sorted(rated, key=lambda candidate: -candidate.evidence)
        kinds = [(candidate.label, candidate.wide) for candidate in ranked]
        return [kept for at, kept in enumerate(ranked) if kinds[:at].count(kinds[at]) < 2][:count]
