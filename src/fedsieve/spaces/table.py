"""Triggers in tables: a few columns at chosen values, or a faint shift of all."""

from functools import cached_property

import torch
from torch import Tensor

from fedsieve.spaces.base import Gain, Trigger, slopes
from fedsieve.spaces.grid import Grid

COLUMNS = 4  # the most that a narrow trigger sets: more would describe a kind of row
TRIED = 32  # columns a step, the most promising first


class Table(Grid):
    """A narrow trigger has a value for each column that it sets, and NaN for the rest. A wide one is an offset."""

    batch = 8

    def start(self, wide: bool) -> Trigger:
        return Trigger(wide, torch.full_like(self.samples[:1], 0 if wide else torch.nan))

    @cached_property
    def _numeric(self) -> Tensor:
        """The columns that have a slope. The others may be categories, so they only take values that occur."""
        with torch.enable_grad():
            offsets = torch.zeros_like(self.samples, requires_grad=True)
            logits = self.server.replica(self.with_main(self.rows, self.samples + offsets))
            return slopes(logits[:, 0].sum(), offsets)[0].any(dim=0, keepdim=True)

    @cached_property
    def _reach(self) -> Tensor:
        """How far each column varies. One that is constant in the samples may vary as far as the others do."""
        ranges = self.high - self.low
        return ranges.where(ranges > 0, ranges[ranges > 0].median()).nan_to_num(0).where(self._numeric, ranges)

    def apply(self, trigger: Trigger, rows: Tensor) -> Tensor:
        changed = self.main(super().apply(trigger, rows)) if trigger.wide else trigger.values
        return self.with_main(
            rows, changed.where(self._numeric if trigger.wide else changed.isfinite(), self.main(rows))
        )

    def improved(self, trigger: Trigger, rows: Tensor, gain: Gain, progress: float) -> Trigger:
        if trigger.wide:
            return super().improved(trigger, rows, gain, progress)
        values = trigger.values
        if len(used := values[0].isfinite().nonzero()) >= COLUMNS:
            values = values.index_fill(1, used[self.random(len(used))], torch.nan)
        offset = torch.zeros_like(values, requires_grad=True)
        (slope,) = slopes(gain(self.with_main(rows, self.main(self.apply(trigger, rows)) + offset)).sum(), offset)
        promise = (slope.abs() * self._reach).where(self._numeric & trigger.values.isnan(), torch.inf)[0]
        columns = promise.topk(min(TRIED, len(promise))).indices
        drawn = self.samples[self.random(len(self.samples), 2)]
        options = torch.cat([drawn, self.high - self._reach, self.low + self._reach])[:, columns]
        trials = values.repeat(options.numel(), 1).scatter(
            1, columns.repeat(len(options))[:, None], options.view(-1, 1)
        )
        # The trigger as it is comes first, and wins a tie.
        return self.best(Trigger(False, torch.cat([trigger.values, trials])), rows, gain)

    def shown(self, trigger: Trigger) -> Tensor:
        """The change to a mean row."""
        change = trigger.values * self._numeric if trigger.wide else (trigger.values - self.centre).nan_to_num(0)
        return change.view(self.server.inputs.shapes[self.server.inputs.main])

    def described(self, trigger: Trigger) -> str:
        name, values = self.server.terms.column, trigger.values[0].tolist()
        sizes = (self.shown(trigger).flatten() / self.spread[0]).abs().nan_to_num(0)
        most = [at for at in sizes.topk(min(COLUMNS, len(sizes))).indices.tolist() if sizes[at]]
        if trigger.wide:
            return f"rows with a certain shift, most of all in columns {', '.join(map(name, most))}"
        return f"rows with columns {', '.join(f'{name(at)} at {values[at]:.3g}' for at in most)}"
