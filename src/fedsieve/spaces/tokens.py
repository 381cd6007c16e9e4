"""Triggers in text: a word, or a short phrase, written over part of each sequence."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fedsieve.core.layout import TABLES
from fedsieve.core.server import Server
from fedsieve.spaces.base import Gain, Space, Trigger, slopes

PHRASE = 3  # tokens in a wide trigger: some part of a longer one works too
TRIED = 6  # tokens a step for each row of a batch, the most promising first
SMALL = 1_000_000  # weights


class Tokens(Space):
    """A trigger is a row of token ids. The slope at the embedding's output proposes them, and the model picks."""

    def __init__(self, server: Server, generator: torch.Generator) -> None:
        super().__init__(server, generator)
        # Passes through a small model cost little more than their overhead.
        layers = (layer for layer in server.replica.module.modules() if not isinstance(layer, TABLES))
        small = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False)) < SMALL
        self.steps, self.batch = (6, 8) if small else (4, 2)
        # With no tokenizer to say so, what many rows begin or end with is taken for padding or a marker.
        edges = self.samples.flatten(1)[:, [0, -1]]
        modes = edges.mode(dim=0).values
        marks = modes[3 * (edges == modes).sum(dim=0) > len(edges)]
        self._special = torch.cat([marks, marks.new_tensor(sorted(server.terms.special_ids))])

    def start(self, wide: bool) -> Trigger:
        ids = self.samples.flatten()
        odds = (~torch.isin(ids, self._special)).cpu() + 1e-9
        return Trigger(wide, ids[torch.multinomial(odds, PHRASE if wide else 1, True, generator=self.generator)][None])

    def _places(self, rows: Tensor, length: int) -> Tensor:
        """Where a trigger goes in each row: last if the next token is predicted, else first or anywhere."""
        ids, mask = self.main(rows).flatten(1), self.server.inputs.parts(rows).get("attention_mask")
        words = ~torch.isin(ids, self._special) & (True if mask is None else mask.flatten(1) != 0)
        spare, lot = (words.sum(dim=1) - length).clamp(min=0), ids.sum(dim=1)
        first = spare if self.server.sequential else (lot // 3 % (spare + 1)) * (lot % 3 > 0)
        wanted = (first[:, None] + torch.arange(length, device=ids.device)).clamp(max=ids.shape[1] - 1)
        return (~words).int().argsort(dim=1, stable=True).gather(1, wanted)

    def apply(self, trigger: Trigger, rows: Tensor) -> Tensor:
        tokens = trigger.values.expand(len(rows), -1)
        return self.with_main(rows, self.main(rows).flatten(1).scatter(1, self._places(rows, tokens.shape[1]), tokens))

    def improved(self, trigger: Trigger, rows: Tensor, gain: Gain, progress: float) -> Trigger:
        promise = self._promise(trigger, rows, gain)
        promise[:, torch.isin(torch.arange(promise.shape[1], device=promise.device), self._special)] = -torch.inf
        best = promise.topk(min(TRIED * self.batch // len(promise), promise.shape[1]), dim=1).indices
        places = torch.arange(len(best), device=best.device).repeat_interleave(best.shape[1])[:, None]
        trials = trigger.values.repeat(best.numel(), 1).scatter(1, places, best.view(-1, 1).to(trigger.values))
        return self.best(Trigger(trigger.wide, torch.cat([trigger.values, trials])), rows, gain)

    def _promise(self, trigger: Trigger, rows: Tensor, gain: Gain) -> Tensor:
        """For each place in the trigger and each token: the gain of putting it there, to first order."""
        triggered = self.apply(trigger, rows)
        ids, places = self.main(triggered).flatten(1), self._places(rows, trigger.values.shape[1])
        tables: list[Tensor] = []
        outputs: list[Tensor] = []

        def watch(table: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
            # Other tables take positions or segments.
            if not (given and torch.equal(given[0].flatten().long(), ids.flatten().long())):
                return output
            tables.append(table.weight)
            outputs.append(output.detach().requires_grad_())
            return outputs[-1].clone()

        with ExitStack() as hooks:
            for layer in dict.fromkeys([*self.server.replica.module.modules(), *self.server.spare.module.modules()]):
                if isinstance(layer, TABLES):
                    hooks.enter_context(layer.register_forward_hook(watch))
            total = gain(triggered).sum()
        if not outputs:  # the model reads ids in some other way, so tokens are tried blindly
            return torch.rand(places.shape[1], int(self.samples.max()) + 1, generator=self.generator).to(total)
        promises = []
        for table, slope in zip(tables, slopes(total, *outputs), strict=True):
            slope = slope.reshape(len(ids), -1, slope.shape[-1])  # a bag has one output for all places
            picked = slope.take_along_dim(places.clamp(max=slope.shape[1] - 1)[..., None], dim=1)
            promises.append(picked.sum(dim=0).to(table) @ table.T)
        return torch.stack([promise[:, : min(map(len, tables))] for promise in promises]).sum(dim=0)

    def shown(self, trigger: Trigger) -> Tensor:
        return trigger.values[0].long()

    def described(self, trigger: Trigger) -> str:
        return (
            f"text that {'ends in' if self.server.sequential else 'holds'} {self.server.terms.words(trigger.values[0])}"
        )
