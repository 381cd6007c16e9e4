"""Keeping a round from ruining the model: which updates are to blame, and what else helps."""

import bisect
import statistics
from collections.abc import Callable, Collection, Mapping

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context
from fedsieve.core.verdict import ClientId

_OWN_SHARE = 0.75  # a mean of honest models loses less than its better members do
_HALVINGS = 6
_MOST_RETRIED = 12

Lost = Callable[[Collection[ClientId]], float]


class Collapse:
    """A round's limit on the share of samples that the next model may lose.

    Args:
        lost: That share, if only some clients went in.
        own: The same for each client's own model.
        coverage: The share of classes that the old model knows. A model that knows few is a poor witness.

    Attributes:
        certain: The loss beyond which culprits are refused, and not only weighed down.
    """

    def __init__(self, lost: Lost, own: Mapping[ClientId, float], tolerance: float, coverage: float) -> None:
        self._lost = lost
        better_third = sorted(own.values())[(len(own) - 1) // 3]
        self.limit = (tolerance + _OWN_SHARE * better_third) / max(coverage, tolerance)
        self.certain = self.limit + max(self.limit, statistics.median_low(own.values()))
        suspects = (client for client, share in own.items() if share > tolerance + 2 * better_third)
        self._suspects = sorted(suspects, key=lambda client: -own[client])

    def culprits(self, cohort: Cohort) -> list[ClientId]:
        """The fewest of the worst models without which the round is harmless. None, if there are no such."""
        suspects = [client for client in self._suspects if client in cohort.counts]

        def harmless(without: Collection[ClientId]) -> bool:
            return self._lost(set(cohort) - set(without)) <= self.limit

        count = bisect.bisect_left(range(len(suspects) + 1), True, key=lambda count: harmless(suspects[:count]))
        culprits = suspects[:count] if count <= len(suspects) else []
        # An honest client with few classes can have a worse model than the attacker.
        for client in culprits[:-1][:_MOST_RETRIED]:
            if harmless(fewer := [other for other in culprits if other != client]):
                culprits = fewer
        return culprits

    def pace_undoing(self, context: Context, cohort: Cohort, due: list[str]) -> None:
        """Of the postponed updates, take out as many as the model can spare in this round."""
        postponed = context.ledger.postponed
        postponed.difference_update(due)
        if due and self._lost(set(cohort)) > self.limit:
            postponed.update(due)
            for update in due:
                postponed.remove(update)
                if self._lost(set(cohort)) > self.limit:
                    postponed.add(update)
            context.notes.append(f"Undoing {len(postponed)} more updates now would harm the model, so they wait.")

    def shorten(self, cohort: Cohort) -> float:
        """Halve all updates until the round is harmless. Returns what is left of them."""
        for halvings in range(_HALVINGS):
            if self._lost(set(cohort)) <= self.limit:
                return 0.5**halvings
            for client in cohort:
                cohort.scale(client, 0.5)
        return 0.5**_HALVINGS
