"""Which earlier updates the global weights hold, and with what share, so that one can be taken back out."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fedsieve.core import geometry
from fedsieve.core.verdict import ClientId

Entry = dict[str, Any]

_MARK = 509
_SAME = 0.1  # weights are known if the nearest mark is this much nearer than the next, as after rounding
_MARKS_KEPT = 64
_CONVICTED_KEPT = 30


def key(number: int, name: str) -> str:
    """Names an update by its round and its client's `repr`."""
    return f"{number}:{name}"


def mark(parameters: Tensor) -> Tensor:
    """A few sums by which these parameters are known again."""
    return geometry.folded(parameters.double(), _MARK)


class Ledger:
    """One round's view of the books.

    Every model that a round began or ended with has a mark, and a list of the updates in it. So a
    model that the operator went back to is known, and one from elsewhere is taken to hold none.

    Attributes:
        state: "entries" has each update's `pull`, its share of its change to the parameters.
        postponed: The keys of those to leave in for this round.
    """

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.state = state or {"entries": {}, "marks": [], "held": []}
        self._watched: set[str] | None = None
        self.postponed: set[str] = set()
        self._accused: set[str] = set()

    def open(self, parameters: Tensor) -> None:
        """Find out what the weights that a round begins with hold."""
        if not self.state["entries"]:
            self.state["marks"], self.state["held"] = [], []
        own, marks = mark(parameters), self.state["marks"]
        if marks:
            distances = torch.stack([(known["mark"] - own).norm() for known in marks]).tolist()
            nearest = min(distances)
            next_nearest = min((distance for distance in distances if distance > nearest), default=0)
            matches = [known for known, distance in zip(marks, distances, strict=True) if distance == nearest]
            self.state["held"] = list(matches[-1]["held"]) if nearest <= _SAME * next_nearest else []
        self._note(own)

    def _note(self, own: Tensor) -> None:
        others = [known for known in self.state["marks"] if not torch.equal(known["mark"], own)]
        self.state["marks"] = [*others, {"mark": own, "held": list(self.state["held"])}][-_MARKS_KEPT:]

    def watch(self, updates: Iterable[str]) -> None:
        """Name the updates that a stage may yet convict. Others are forgotten, unless no stage names any."""
        self._watched = {*(self._watched or ()), *updates}

    def convict(self, update: str) -> bool:
        """Have an update undone in any model that holds it, now or later. Returns whether this one does."""
        self._accused.add(update)
        if update in self.state["entries"]:
            self.state["entries"][update]["convicted"] = True
        return update in self.state["held"]

    def wants(self, number: int, client: ClientId) -> bool:
        """Whether this round's update of a client is worth an entry."""
        name = key(number, repr(client))
        return name in (self._watched or ()) or name in self._accused

    @property
    def due(self) -> dict[str, Entry]:
        """The updates to take out in this round, the oldest first."""
        held = set(self.state["held"]) - self.postponed
        return {name: entry for name, entry in self.state["entries"].items() if entry["convicted"] and name in held}

    def close(self, number: int, parameters: Tensor, undone: Collection[str], pulls: Mapping[ClientId, Tensor]) -> None:
        """Record the weights that a round ended with, and what came into them and went out."""
        entries = self.state["entries"]
        for client, pull in pulls.items():
            plain = int(client) if isinstance(client, Integral) else str(client)
            name = key(number, repr(client))
            entries[name] = {"round": number, "client": plain, "pull": pull, "convicted": name in self._accused}
            self.state["held"].append(name)
        convicted = [name for name, entry in entries.items() if entry["convicted"]][-_CONVICTED_KEPT:]
        watched = entries if self._watched is None else self._watched
        kept = {name: entry for name, entry in entries.items() if name in convicted or name in watched}
        self.state["entries"] = kept
        self.state["held"] = [name for name in self.state["held"] if name in kept and name not in undone]
        # A model that holds none of them need not be known again, but the last is the measure of nearness.
        *older, last = self.state["marks"]
        self.state["marks"] = [*(known for known in older if not kept.keys().isdisjoint(known["held"])), last]
        self._note(mark(parameters))
