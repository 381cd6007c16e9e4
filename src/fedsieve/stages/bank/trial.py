"""How the recent updates answer to a trigger: by their cosine with its signature, or in their real models."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsieve.core.geometry import unit
from fedsieve.spaces.base import Trigger
from fedsieve.stages.bank import null
from fedsieve.stages.bank.board import Board, Test
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.null import Floats
from fedsieve.stages.bank.records import Candidate
from fedsieve.stages.bank.search import search
from fedsieve.stages.bank.sketch import TINY

LEAST_SPREAD = 0.2  # in logits: a trigger must do something in a real model to convict there


class Model(NamedTuple):
    """A client's real model: what gives its weights, and its update's length."""

    weights: Callable[[], Tensor]
    length: float


class Trial:
    """An update is its place in `records.recent`.

    Attributes:
        models: Those of this round's updates.
        whitened: The updates, at length 1.
    """

    def __init__(self, lens: Lens, board: Board, models: Mapping[int, Model]) -> None:
        self.lens, self.board, self.models = lens, board, models
        sketches = torch.stack([update.sketch for update in board.records.recent]).to(lens.decoys)
        self._whiten = lens.whitening_for(sketches)
        whitened = self._whiten(sketches)
        lengths = whitened.norm(dim=1, keepdim=True) + TINY
        self._sketches, self.whitened = sketches / lengths, whitened / lengths
        self._gram = self._cosines(self.whitened.T)
        self._chance = float(np.median(np.abs(self._cosines(lens.decoys.T)))) / 0.6745 + 1e-6

    def _cosines(self, vectors: Tensor) -> Floats:
        return (self.whitened @ vectors).double().cpu().numpy()

    def target(self, weights: Floats) -> Tensor:
        """The whitened sum of the updates with these weights, less what other updates teach too."""
        weights = weights / (np.sqrt(weights @ self._gram @ weights) + TINY)
        likeness = self._gram @ weights
        unlike, inverse = null.explaining(self._gram, likeness, self.board.clear(likeness))
        weights[unlike] -= inverse @ likeness[unlike]
        return unit(self.whitened.new_tensor(weights) @ self.whitened)

    def candidate(self, label: int, trigger: Trigger, weights: Floats) -> Candidate:
        """A trigger that was fitted to the sum of the updates with these weights."""
        source = unit(self._sketches.new_tensor(weights / weights.max()) @ self._sketches).bfloat16()
        clients = sorted(set(self.board.clients[weights > weights.max() / 10].tolist()))
        return Candidate(label, trigger.wide, trigger.values, source, clients)

    def _source(self, candidate: Candidate) -> Tensor:
        return unit(self._whiten(candidate.source[None].to(self.whitened))[0])

    def test(self, candidate: Candidate, new: bool = False) -> None:
        """Score all updates by their cosine with the signature. A `new` candidate also shows what searches achieve."""
        signature = self.lens.signature(candidate.trigger, candidate.label)[0]
        signature, source = self.lens.beyond_clean(candidate.label, candidate.wide)(signature), self._source(candidate)
        responses, likeness = self._cosines(torch.stack([signature, source], dim=1)).T
        # What other updates predict of a response is no evidence. Each of those is predicted from the rest.
        unlike, inverse = null.explaining(self._gram, likeness, self.board.clear(likeness))
        weights = inverse @ responses[unlike]
        responses = responses - self._gram[:, unlike] @ weights
        responses[unlike] = weights / inverse.diagonal()
        fit = float(source @ signature) - likeness[unlike] @ weights if new else None
        among = np.arange(len(responses))
        honest = 1 / 2 if candidate.wide else 1 / 3  # most of a cohort may well learn a class's broad features
        self.board.add(Test(candidate, "cosine", among, responses, likeness, self._chance, honest), fit)

    def gauge(self) -> None:
        """Once, see how well searches fit mere noise. Where inputs outnumber weights, they can fit any update."""
        lens, records = self.lens, self.board.records
        if "cosine noise" not in records.measured:
            noise = unit(torch.randn(self.whitened.shape[1], generator=lens.generator).to(self.whitened))
            signature = lens.signature(search(lens, 0, lens.space.start(True), noise), 0)[0]
            records.note("cosine noise", [float(signature @ noise) / self._chance], 1)

    def test_in_models(self, candidates: Sequence[Candidate], sources: Sequence[int]) -> None:
        """Score this round's updates by what triggers gain in their real models. Each was fitted to one of those."""
        lens, among = self.lens, np.array(list(self.models))
        clean, labels = lens.judging[: len(lens.judging) // 2], [candidate.label for candidate in candidates]
        rows = torch.cat([clean, *(lens.space.apply(candidate.trigger, clean) for candidate in candidates)])

        def gains(change: Tensor) -> Tensor:
            means = change[:, labels].view(-1, len(clean), len(labels)).mean(dim=1)
            return means[1:].diagonal() - means[0]

        found = lens.changes((model.weights() for model in self.models.values()), rows, gains).T.double().cpu().numpy()
        lengths = np.array([model.length for model in self.models.values()])
        for candidate, source, gained in zip(candidates, sources, found, strict=True):
            responses = gained / np.maximum(1, lengths / (np.median(lengths) + TINY))  # a long update changes all more
            spreads = self.board.records.measured.get(f"gain spreads {candidate.wide:d}", [0.0])
            fit = responses[among == source][0]
            likeness = self._cosines(self._source(candidate))
            # One cohort is too small a sample to overrule its own majority.
            chance, honest = max(LEAST_SPREAD, statistics.median(spreads)), 1 / 2
            self.board.add(Test(candidate, "gain", among, responses, likeness[among], chance, honest, gained), fit)
