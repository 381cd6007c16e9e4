"""Keeping a round from ruining the model: which updates are to blame, and what else helps."""

import bisect
from collections.abc import Collection

from fedsieve.core.verdict import ClientId
from fedsieve.stages.guard.hearing import Hearing

_OWN_SHARE = 0.75  # a mean of honest models loses less than its better members do
_HALVINGS = 12
_MOST_RETRIED = 12


class Collapse:
    """A round's `limit` on the share of samples that the next model may lose.

    Attributes:
        certain: The loss that no honest cohort causes.
    """

    def __init__(self, hearing: Hearing, tolerance: float) -> None:
        self._hearing, own, yardstick = hearing, hearing.own_losses, hearing.yardstick
        better_third = sorted(own.values())[(len(own) - 1) // 3]
        # A model that knows few classes is a poor witness.
        self.limit = (tolerance + _OWN_SHARE * better_third) / max(yardstick.coverage, tolerance)
        self.certain = self.limit + max(self.limit, yardstick.usual_loss)
        suspects = (client for client, share in own.items() if share > tolerance + 2 * better_third)
        self._suspects = sorted(suspects, key=lambda client: -own[client])

    def blame(self, beyond: float, weight: float) -> None:
        """If the next model loses more than `beyond`, give the culprits this weight."""
        if (harm := self._hearing.lost()) > beyond:
            reason = (
                f"With it, the next model would take {harm:.0%} of the server's samples from their class, "
                f"where {self.limit:.0%} is the limit"
            )
            self._hearing.weigh_down(self._culprits(), weight, reason)

    def _harmless(self, without: Collection[ClientId] = ()) -> bool:
        return self._hearing.lost(without) <= self.limit

    def _culprits(self) -> list[ClientId]:
        """The fewest of the worst models without which the round is harmless, if there are such."""
        suspects = [client for client in self._suspects if client in self._hearing.cohort.counts]
        count = bisect.bisect_left(range(len(suspects) + 1), True, key=lambda count: self._harmless(suspects[:count]))
        culprits = suspects[:count] if count <= len(suspects) else []
        # An honest client with few classes can have a worse model than the attacker.
        for client in culprits[:-1][:_MOST_RETRIED]:
            if self._harmless(fewer := [other for other in culprits if other != client]):
                culprits = fewer
        return culprits

    def shorten(self) -> None:
        """Halve all updates until the round is harmless."""
        cohort, halvings = self._hearing.cohort, 0
        while halvings < _HALVINGS and not self._harmless():
            halvings += 1
            for client in cohort:
                cohort.scale(client, 0.5)
        if halvings:
            self._note(f"The round's step was cut to {0.5**halvings:.2g} of its length, as it harmed the model.")

    def pace_undoing(self, due: list[str]) -> None:
        """Of these postponed updates, take out as many as the model can spare in this round."""
        postponed = self._hearing.context.ledger.postponed
        postponed.difference_update(due)
        if due and not self._harmless():
            postponed.update(due)
            for update in due:
                postponed.remove(update)
                if not self._harmless():
                    postponed.add(update)
            self._note(f"Of the updates to undo, {len(postponed)} must wait: it would harm the model now.")

    def _note(self, note: str) -> None:
        if not self._hearing.context.monitor:
            self._hearing.context.notes.append(note)
