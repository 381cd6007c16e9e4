"""Norm clipping (Sun et al., 2019)."""

import statistics
from dataclasses import dataclass

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings, Stage, require
from fedsieve.core.verdict import Verdict


@dataclass(frozen=True)
class NormClip(Stage):
    """Scales a delta's parameters by min(1, bound / length).

    Attributes:
        bound: None is the median length of all valid updates, rejected ones included.
        before_inspection: Let other stages judge the clipped updates.
    """

    bound: float | None = None
    before_inspection: bool = False

    def __post_init__(self) -> None:
        require(self.bound is None or self.bound > 0, "bound", self.bound, "positive")

    def condition(self, context: Context, cohort: Cohort) -> Findings:
        return self._clip(context, cohort) if self.before_inspection else {}

    def repair(self, context: Context, cohort: Cohort, verdicts: Findings) -> Findings:
        findings = {} if self.before_inspection else self._clip(context, cohort)
        return {client: verdicts[client].joined(finding) for client, finding in findings.items()}

    def _clip(self, context: Context, cohort: Cohort) -> Findings:
        norms = {client: cohort.norm(client) for client in cohort}
        bound = self.bound or statistics.median(norms.values())
        findings = {}
        for client, norm in norms.items():
            reason = ""
            if norm > bound:
                cohort.scale(client, bound / norm, context.server.layout.parameters)
                reason = f"Its length was cut from {norm:.3g} to {bound:.3g}."
            findings[client] = Verdict(reason=reason, scores={"norm": norm, "bound": bound})
        return findings
