"""One round's measurements for the guard, and the weights that it gives."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Outcome
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.stages.guard.signs import Directions, Sign
from fedsieve.stages.guard.yardstick import Yardstick, information

_MOST_SAMPLES = 256
_MOST_COORDINATES = 32_768
_LARGEST_LOGIT = 1e6
_AS_GOOD_AS_OUT = 0.01  # a weight


class Hearing:
    """Lowers the cohort's counts, and takes out the updates that it refuses.

    Attributes:
        clients: The cohort as it came, which a `Sign` counts positions in.
        classes: Those that are told apart, in the order of the logits. Of a vocabulary, only the likeliest are.
        old: The `information` of the model that the round began with.
    """

    def __init__(self, context: Context, cohort: Cohort, outcome: Outcome) -> None:
        self.context, self.cohort, self.clients = context, cohort, list(cohort)
        self.findings: dict[ClientId, Verdict] = {}
        self._outcome, self._first_shares = outcome, _shares(cohort)
        self._latest: tuple[Tensor, Tensor] | None = None
        rows = context.server.examples("The default recipe")
        picks = torch.randperm(len(rows), generator=context.generator("samples"))[:_MOST_SAMPLES]
        self._front = context.server.shared_front(rows[picks] if len(picks) < len(rows) else None)
        old = self._all_logits(context.before)
        self.classes = _likeliest(old)
        old = self._narrowed(old)
        coordinates = _some_coordinates(context)
        views = [(self._logits(weights := cohort.weights(c)), (weights - context.sent)[coordinates]) for c in cohort]
        own, deltas = map(torch.stack, zip(*views, strict=True))
        self.old, self.yardstick, self.directions = information(old)[0], Yardstick(old, own), Directions(deltas)
        self.own_losses = dict(zip(self.clients, self.yardstick.own_losses, strict=True))

    @torch.no_grad()
    def _all_logits(self, weights: Tensor) -> Tensor:
        return self._front(weights).nan_to_num_(0).clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    def _narrowed(self, logits: Tensor) -> Tensor:
        """The logits of `classes`, and if there are others, the highest of theirs. It uses up those given."""
        if len(self.classes) == logits.shape[1]:
            return logits
        kept = logits[:, self.classes]
        logits[:, self.classes] = -torch.inf
        return torch.cat([kept, logits.amax(dim=1, keepdim=True)], dim=1)

    def _logits(self, weights: Tensor) -> Tensor:
        return self._narrowed(self._all_logits(weights))

    def next(self, without: Collection[ClientId] = ()) -> Tensor:
        """The next model's logits as things stand, or without some updates."""
        weights = self._outcome(set(self.cohort) - set(without))
        # Most rounds ask about one model, several times.
        if self._latest is None or not torch.equal(weights, self._latest[0]):
            self._latest = weights, self._logits(weights)
        return self._latest[1]

    def lost(self, without: Collection[ClientId] = ()) -> float:
        return self.yardstick.lost(self.next(without))

    def gain(self, without: Collection[ClientId]) -> float:
        """How much better the next model is without these updates."""
        (before, even_before), (after, even_after) = information(self.next()), information(self.next(without))
        # Without a site's classes the model is surer of the rest, so what it loses in evenness counts again.
        return after - before + min(even_after - even_before, 0)

    def weigh(self, found: Iterable[Sign]) -> None:
        for sign in sorted(found, key=lambda sign: sign.weight):
            self.weigh_down([self.clients[sign.update]], sign.weight, sign.reason)

    def weigh_down(self, clients: Iterable[ClientId], factor: float, reason: str) -> None:
        cohort = self.cohort
        for client in [client for client in clients if factor < 1 and client in cohort.counts]:
            earlier = self.findings.get(client, Verdict())
            weight, reasons = factor * earlier.scores.get("weight", 1), f"{earlier.reason} {reason}".strip()
            if weight < _AS_GOOD_AS_OUT:
                cohort.keep([other for other in cohort if other != client])
                self.findings[client] = Verdict(Decision.REJECTED, f"{reasons}.")
            else:
                cohort.counts[client] *= factor
                reasons = f"{reasons}, so its weight is cut to {weight:.2g}."
                self.findings[client] = Verdict(reason=reasons, scores={"weight": weight})

    def keep_shares(self) -> None:
        """One client's model alone is erratic, so what others lose lifts no update above half of the step."""
        for client, share in _shares(self.cohort).items():
            if share > (most := max(0.5, self._first_shares[client])):
                self.cohort.scale(client, most / share)


def _likeliest(logits: Tensor) -> list[int]:
    """All classes that are predicted, and the likeliest others, up to as many as there may be samples."""
    standing = logits.softmax(dim=1).mean(dim=0) + logits.argmax(dim=1).bincount(minlength=logits.shape[1])
    return sorted(standing.topk(min(_MOST_SAMPLES, len(standing))).indices.tolist())


def _shares(cohort: Cohort) -> dict[ClientId, float]:
    total = sum(cohort.counts.values())
    return {client: count / total for client, count in cohort.counts.items()}


def _some_coordinates(context: Context) -> Tensor:
    """A secret sample of the positions of the parameters that train."""
    spans = [slot.span for slot in context.server.layout.trainable]
    share = min(1, _MOST_COORDINATES / sum(span.stop - span.start for span in spans))
    if share == 1:
        return torch.cat([torch.arange(span.start, span.stop) for span in spans])
    generator = context.generator("coordinates")
    counts = ((span, round(share * (span.stop - span.start))) for span in spans)
    return torch.cat([torch.randint(s.start, s.stop, (n,), generator=generator) for s, n in counts if n]).unique()
