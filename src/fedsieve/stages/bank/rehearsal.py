"""Trying patches on the clients' real models.

An attacker can train any score of its update to zero, but its trigger must still work in its model.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context, Findings
from fedsieve.core.verdict import ClientId, Decision, Verdict
from fedsieve.stages.bank.candidate import Candidate
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.search import search

_IMAGES = 40
_FEWEST_IMAGES = 12  # a patch that is fitted to fewer can turn them all in an honest model
_PROOF = 0.9  # the share of images that a patch must turn in the model that it was fitted to
_ECHO = 0.5  # and then in any other
_KEPT = 3
_IDLE_ROUNDS = 10


def rehearse(
    context: Context,
    cohort: Cohort,
    lens: Lens,
    suspects: Mapping[ClientId, Candidate],
    convicted: Mapping[ClientId, Candidate],
    everyone: bool = False,
) -> Findings:
    """Reject the suspects whose models obey a patch. They come most suspect first, each with a patch to start from.

    Known patches are tried on all, and new ones are sought in the `convicted`, and in a few suspects unless
    `everyone` is set.
    """
    if len(clean := lens.draw(_IMAGES)) < _FEWEST_IMAGES:
        return {}
    proven = [kept for kept in context.state.get("proven", []) if context.round - kept["round"] <= _IDLE_ROUNDS]
    findings: dict[ClientId, Verdict] = {}

    def turned(patch: Candidate) -> float:
        return lens.turned(clean, patch.apply(lens, clean), patch.label)

    def models(client: ClientId) -> Iterator[None]:
        """Aim at a client's model as it would go in, then as it was trained: clipping can put a trigger to sleep."""
        for weights in (cohort.weights, cohort.uploaded)[: 1 + (cohort.cut(client) < 1)]:
            lens.aim_at_model(weights(client))
            yield

    def obeys(client: ClientId, patch: Candidate, needed: float) -> bool:
        if (share := turned(patch)) >= needed:
            reason = f"A patch turns {share:.0%} more of the server's images to label {patch.label} in its model."
            findings[client] = Verdict(Decision.REJECTED, reason, {"turned": share}, patch.label, patch.picture(lens))
        return share >= needed

    def try_on_all(kept: list[dict[str, Any]]) -> None:
        for client in [client for client in suspects if kept and client not in findings]:
            obeyed = (e for _ in models(client) for e in kept if obeys(client, Candidate(**e["patch"]), _ECHO))
            if entry := next(obeyed, None):
                entry["round"] = context.round

    def fitted(patch: Candidate) -> Candidate:
        return search(lens, search(lens, replace(patch, source=torch.zeros(0))))

    # A patch that works for a client who is convicted already may expose a weaker colluder.
    for client, start in convicted.items():
        if not any(turned(Candidate(**entry["patch"])) >= _PROOF for _ in models(client) for entry in proven):
            working = (patch for _ in models(client) if turned(patch := fitted(start)) >= _PROOF)
            proven += [{"patch": vars(patch), "round": context.round} for patch in itertools.islice(working, 1)]
    try_on_all(proven)
    left = [client for client in suspects if client not in findings]
    for client in left if everyone else _chosen(left, lens.generator):
        lens.aim_at_model(cohort.weights(client))
        patch = fitted(suspects[client])
        if client not in findings and obeys(client, patch, _PROOF):
            proven.append({"patch": vars(patch), "round": context.round})
            try_on_all(proven[-1:])
    context.state["proven"] = sorted(proven, key=lambda kept: kept["round"])[-_KEPT:]
    return findings


def _chosen(clients: list[ClientId], generator: torch.Generator) -> list[ClientId]:
    """The most suspect tenth, and as many at random, so that looking harmless is no shelter."""
    count = math.ceil(len(clients) / 10)
    others = clients[count:]
    return clients[:count] + [others[at] for at in torch.randperm(len(others), generator=generator)[:count]]
