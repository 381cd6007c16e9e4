"""One round's way through the phases of a recipe."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedsieve.core import counts as claims
from fedsieve.core import gate, seeds, trees
from fedsieve.core.cohort import Cohort
from fedsieve.core.ledger import Ledger
from fedsieve.core.server import Server
from fedsieve.core.stage import Context, Findings, Stage
from fedsieve.core.timing import Stopwatch
from fedsieve.core.verdict import ClientId, Decision, Verdict

Uploads = Mapping[ClientId, Mapping[str, Tensor]]
_SHARE_ERROR = 0.05  # how far finalizing may stretch or shrink the step before the shares count as unknown


def aggregates(stage: Stage) -> bool:
    """Whether this is a recipe's aggregating stage."""
    return type(stage).aggregate is not Stage.aggregate


class Pipeline:
    """Runs the phases of one round, and collects the verdicts."""

    def __init__(
        self,
        server: Server,
        stages: Sequence[Stage],
        states: Sequence[dict[str, Any]],
        ledger: Ledger,
        number: int,
        before: Tensor,
        monitor: bool,
    ) -> None:
        self.before = before
        self.sent = before
        self.ledger = ledger
        self.verdicts: dict[ClientId, Verdict] = {}
        self.stopwatch = Stopwatch(before.device)
        self.contexts = [
            Context(server, number, at, before, before, state, ledger, monitor=monitor)
            for at, state in enumerate(states)
        ]
        self._steps = list(zip(stages, self.contexts, strict=True))
        self._aggregating = next(step for step in self._steps if aggregates(step[0]))
        self._objectors: defaultdict[ClientId, set[int]] = defaultdict(set)
        self._server = server
        self._number = number

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        # Stages need gradients and full precision, whatever mode the caller is in.
        device = self.before.device
        with (
            self.stopwatch(name),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            seeds.seeded_globals(device, self._server.seed, self._number, name),
        ):
            yield

    def prepare(self) -> Tensor:
        """The weights to send."""
        weights = self.before
        with self._phase("prepare"):
            for stage, context in self._steps:
                weights = stage.prepare(context, weights)
        return weights

    def validate(self, sent: Tensor, uploads: Uploads, counts: Mapping[ClientId, float] | None) -> Cohort:
        """The cohort of the uploads that pass the gate."""
        self.sent, layout = sent, self._server.layout
        for context in self.contexts:
            context.sent = sent
        valid = {}
        with self._phase("validate"):
            for client in sorted(uploads, key=lambda client: (isinstance(client, str), client)):
                count: Any = 1 if counts is None else counts.get(client)
                if fault := gate.upload_fault(layout, uploads, client) or gate.count_fault(count):
                    self.verdicts[client] = Verdict(Decision.INVALID, f"The upload is malformed: {fault}.")
                else:
                    self.verdicts[client], valid[client] = Verdict(), float(count)
            cohort = Cohort(layout, sent, uploads, valid)
            for client in cohort if layout.frozen else ():
                if name := gate.moved_frozen(layout, uploads[client], self._server.blueprint.tensors):
                    self.verdicts[client] = Verdict(reason=f"It moves {name!r}, which is frozen and stays as it is.")
        return cohort

    def condition(self, cohort: Cohort) -> None:
        """Limit counts, let the stages edit the updates, and leave in the cohort those that are still valid."""
        with self._phase("inspect"):
            if any(stage.caps_counts for stage, _ in self._steps):
                self._cap_counts(cohort)
            for stage, context in self._steps:
                self._join(context, stage.condition(context, cohort) if len(cohort) else {})
                self._drop(cohort, Decision.INVALID)

    def _cap_counts(self, cohort: Cohort) -> None:
        claimed, cohort.counts = cohort.counts, claims.capped(cohort.counts)
        for client, count in cohort.counts.items():
            if count < claimed[client]:
                reason = f"Its count of {claimed[client]:,.10g} examples was capped at {count:,.10g}, twice the median."
                self.verdicts[client] = self.verdicts[client].joined(Verdict(reason=reason, scores={"count": count}))

    def judge(self, cohort: Cohort) -> None:
        """Inspect, repair and review the cohort, and leave in it only the updates to aggregate."""
        with self._phase("inspect"):
            for stage, context in self._steps:
                self._join(context, stage.inspect(context, cohort))
        with self._phase("repair"):
            for stage, context in self._steps:
                self._mend(context, stage.repair(context, cohort, {c: self.verdicts[c] for c in cohort}))
        self._drop(cohort, Decision.REJECTED, Decision.INVALID)

        def outcome(clients: Collection[ClientId]) -> Tensor:
            stage, context = self._aggregating
            scratch = replace(context, state=trees.copied(context.state), notes=[])
            part = cohort.part(clients)
            return self._undone(self.advance(stage.aggregate(scratch, part)) if len(part) else self.before.clone())

        with self._phase("review"):
            for stage, context in self._steps:
                self._join(context, stage.review(context, cohort, outcome) if len(cohort) else {})
                self._drop(cohort, Decision.REJECTED, Decision.INVALID)

    def _join(self, context: Context, findings: Findings) -> None:
        for client, finding in findings.items():
            self.verdicts[client] = self.verdicts[client].joined(finding)
            if finding.decision == Decision.REJECTED:
                self._objectors[client].add(context.position)

    def _mend(self, context: Context, verdicts: Findings) -> None:
        for client, verdict in verdicts.items():
            objectors = self._objectors[client]
            if verdict.decision == Decision.REJECTED:
                objectors |= set() if objectors else {context.position}
            elif context.position in objectors and len(objectors) > 1:
                objectors.remove(context.position)  # it has mended what it found itself, and no more
                verdict = replace(verdict, decision=Decision.REJECTED)
            self.verdicts[client] = verdict

    def _drop(self, cohort: Cohort, *decisions: Decision) -> None:
        kept = [client for client in cohort if self.verdicts[client].decision not in decisions]
        if len(kept) < len(cohort):
            cohort.keep(kept)

    def combine(self, cohort: Cohort) -> tuple[Tensor, bool]:
        """Aggregate, undo and finalize. Also says whether each update went in with its share of the counts."""
        layout = self._server.layout
        with self._phase("aggregate"):
            stage, context = self._aggregating
            delta = stage.aggregate(context, cohort)
            weights = self._undone(self.advance(delta))
            booked = any(self.ledger.wants(self._number, client) for client in cohort)
            booked = booked and torch.allclose(delta, cohort.mean(), atol=0)
            expected = weights + (self.sent - self.before) if booked else None
        with self._phase("finalize"):
            for stage, context in self._steps:
                weights = stage.finalize(context, cohort, weights)
        if expected is not None:
            step = self._server.lr * delta[layout.parameters]
            booked = bool(((weights - expected)[layout.parameters] @ step).abs() <= _SHARE_ERROR * (step @ step))
        return weights, booked

    def _undone(self, weights: Tensor) -> Tensor:
        for entry in self.ledger.due.values():
            weights[self._server.layout.parameters] -= entry["pull"]
        return weights

    def pulls(self, cohort: Cohort) -> dict[ClientId, Tensor]:
        """What the mean of this cohort added to the parameters for each update that the ledger wants."""
        rate, parameters = self._server.lr / sum(cohort.counts.values()), self._server.layout.parameters
        wanted = [client for client in cohort if self.ledger.wants(self._number, client)]
        return {c: (rate * cohort.counts[c] * cohort.delta(c)[parameters]).bfloat16() for c in wanted}

    def advance(self, delta: Tensor) -> Tensor:
        """Move the global weights by a delta."""
        # Running statistics are estimates, not steps: going past the clients' values has no meaning.
        layout, server_lr = self._server.layout, self._server.lr
        weights = self.before.add(delta, alpha=min(server_lr, 1))
        weights[layout.parameters].add_(delta[layout.parameters], alpha=max(server_lr - 1, 0))
        weights[layout.variances].clamp_(min=0)
        return weights

    def explained(self) -> dict[ClientId, Verdict]:
        """The verdicts, each with a reason."""
        return {
            client: verdict if verdict.reason else replace(verdict, reason=f"The update was {verdict.decision}.")
            for client, verdict in self.verdicts.items()
        }
