"""Krum and Multi-Krum (Blanchard et al., 2017)."""

from dataclasses import dataclass

from fedsieve.core import geometry
from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings, Stage, require
from fedsieve.core.verdict import Decision, Verdict


@dataclass(frozen=True)
class Krum(Stage):
    """Scores an update by its squared distances to its n − f − 2 nearest neighbours, and keeps the lowest.

    Attributes:
        attackers: f. None is a fifth of the cohort, rounded down.
        keep: None is n − f.
    """

    attackers: int | None = None
    keep: int | None = None

    def __post_init__(self) -> None:
        require(self.attackers is None or self.attackers >= 0, "attackers", self.attackers, "0 or more")
        require(self.keep is None or self.keep >= 1, "keep", self.keep, "at least 1")

    def inspect(self, context: Context, cohort: Cohort) -> Findings:
        size = len(cohort)
        attackers = size // 5 if self.attackers is None else self.attackers
        keep = self.keep or size - attackers
        if size <= 2 * attackers + 2 and keep != size:
            reason = f"Krum needs more than {2 * attackers + 2} updates against {attackers} attackers, and has {size}."
            context.notes.append(reason)
            return dict.fromkeys(cohort, Verdict(Decision.REJECTED, reason))
        # The nearest is the update itself.
        scores = geometry.squared_distances(cohort.gram()).sort().values[:, : size - attackers - 1].sum(dim=1)
        ranks = scores.argsort(stable=True).argsort()
        findings = {}
        for client, score, rank in zip(cohort, scores.tolist(), ranks.tolist(), strict=True):
            reason = f"It ranks {rank + 1} of {size} by distance to its neighbours, and Krum keeps {keep}."
            findings[client] = Verdict(Decision.ACCEPTED if rank < keep else Decision.REJECTED, reason, {"krum": score})
        return findings
