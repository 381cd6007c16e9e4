"""What the bank keeps between rounds."""

from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from fedsieve.core import ledger
from fedsieve.spaces.base import Trigger


@dataclass
class Update:
    """A recent update.

    Attributes:
        client: The `repr` of its sender's id.
        score: Its highest so far.
        peaks: The same on its two highest labels, before `null.unrest` and `null.settled`.
    """

    client: str
    round: int
    sketch: Tensor
    flagged: bool = False
    score: float = 0.0
    peaks: dict[str, float] = field(default_factory=dict)
    copy_of: str = ""

    @property
    def sender(self) -> str:
        """Copies of an update speak with one voice, or they would corroborate its oddities."""
        return self.copy_of or self.client

    @property
    def key(self) -> str:
        return ledger.key(self.round, self.client)

    def reach(self, label: str, score: float) -> None:
        peaks = self.peaks | {label: max(self.peaks.get(label, 0.0), score)}
        self.peaks = dict(sorted(peaks.items(), key=lambda peak: -peak[1])[:2])


@dataclass(frozen=True)
class Candidate:
    """A guess at a backdoor.

    Attributes:
        source, clients: The sketch that it was fitted to, and whose updates that was made of.
        evidence: Its recent scores, fading.
    """

    label: int
    wide: bool
    values: Tensor
    source: Tensor
    clients: list[str]
    evidence: float = 0.0

    @property
    def trigger(self) -> Trigger:
        return Trigger(self.wide, self.values)


@dataclass
class Records:
    """The stage's state.

    Attributes:
        measured: Under each name, the latest measurements of honest behaviour, or the labels last searched.
        peaks: Those of the updates that are no longer recent.
    """

    recent: list[Update] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    measured: dict[str, list[float]] = field(default_factory=dict)
    peaks: list[dict[str, float]] = field(default_factory=list)

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        recent = [Update(**update) for update in state.get("recent", [])]
        return cls(
            recent,
            [Candidate(**kept) for kept in state.get("candidates", [])],
            state.get("measured", {}),
            state.get("peaks", []),
        )

    def into(self, state: dict[str, Any]) -> None:
        state["recent"], state["candidates"] = ([vars(one) for one in kept] for kept in (self.recent, self.candidates))
        state["measured"], state["peaks"] = self.measured, self.peaks

    def note(self, name: str, values: list[float], kept: int) -> None:
        self.measured[name] = [*self.measured.get(name, []), *values][-kept:]
