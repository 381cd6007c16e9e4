"""Triggers in images and series: an offset, kept within the samples' range."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core.geometry import unit
from fedsieve.core.server import Server
from fedsieve.spaces.base import Gain, Space, Trigger, slopes

RADIUS = {False: 0.6, True: 0.33}  # in deviations, over the whole input: enough to saturate a spot, or a 20% blend
FADE = 0.15  # a blend also takes some of the input away
SPOT = 0.2  # of each side: a usual patch and a margin
STRIDE = 0.35  # of the radius, so that a few steps reach it
CELLS = {False: (12,), True: (16, 8, 2)}  # coarse views of a slope agree between samples long before its detail does


class Grid(Space):
    """Inputs with channels, and axes of place. A narrow trigger is a spot: a box that shrinks as the search goes on."""

    steps, batch = 10, 4

    def __init__(self, server: Server, generator: torch.Generator) -> None:
        super().__init__(server, generator)
        shape = self.samples.shape
        # Channels come first or last, and there are fewer of them than places.
        self._channels = len(shape) - 1 if shape[-1] < shape[1] and shape[-1] != shape[-2] else 1
        self._places = [axis for axis in range(1, len(shape)) if axis != self._channels]
        over = [0, *self._places]
        self.low, self.high = self.samples.amin(over, keepdim=True), self.samples.amax(over, keepdim=True)
        self.spread, self.centre = torch.std_mean(self.samples, over, keepdim=True)
        self._pace = torch.zeros_like(self.samples[:1])

    def start(self, wide: bool) -> Trigger:
        return Trigger(wide, torch.zeros_like(self.samples[:1]))

    def apply(self, trigger: Trigger, rows: Tensor) -> Tensor:
        changed = self.main(rows).lerp(self.centre, FADE * trigger.wide) + trigger.values
        return self.with_main(rows, changed.clamp(self.low, self.high))

    def improved(self, trigger: Trigger, rows: Tensor, gain: Gain, progress: float) -> Trigger:
        wide, offset = trigger.wide, (trigger.values / self.spread).nan_to_num(0).requires_grad_()
        (slope,) = slopes(gain(self.apply(Trigger(wide, offset * self.spread), rows)).sum(), offset)
        offset, slope = offset.detach(), slope / self._sensitivity ** (1 if wide else 2)
        views = sum((_unit(self._blurred(slope, cells)) for cells in CELLS[wide]), _unit(slope))
        self._pace = self._pace / 2 * (progress > 0) + _unit(views)
        radius = RADIUS[wide] * offset.numel() ** 0.5
        stride, window = STRIDE * radius * (1 - 0.7 * progress), torch.ones_like(offset)
        if not wide:
            window = self._window(offset + stride * _unit(self._pace), SPOT ** min(1, 2 * progress))
        offset = (offset + stride * _unit(self._pace * window)) * window
        offset *= (radius / offset.norm()).clamp(max=1) * self.spread
        return Trigger(wide, offset.clamp(self.low - self.high, self.high - self.low))

    @functools.cached_property
    def _sensitivity(self) -> Tensor:
        """How strongly each place moves the model. Edges move it little, and would never be chosen."""
        rows = self.rows[self.random(len(self.rows), 4 * self.batch)]
        noise = torch.randn(self.main(rows).shape, generator=self.generator).to(self.samples).requires_grad_()
        logits = self.server.replica(self.apply(Trigger(True, RADIUS[True] * self.spread * noise), rows))
        (slope,) = slopes((logits * torch.randn(logits.shape, generator=self.generator).to(logits)).sum(), noise)
        energy = unit(slope.flatten(1)).view_as(slope).square().mean((0, self._channels), keepdim=True)
        energy = self._blurred(energy, *CELLS[False])
        return (energy / energy.mean()).nan_to_num(1).sqrt().clamp(min=0.1)

    def _blurred(self, values: Tensor, cells: int) -> Tensor:
        for axis in self._places:
            lines = values.movedim(axis, -1)
            coarse = functional.adaptive_avg_pool1d(lines.flatten(1, -2), cells)
            values = functional.interpolate(coarse, lines.shape[-1], mode="linear").view(lines.shape).movedim(-1, axis)
        return values

    def _box(self, offset: Tensor, share: float) -> dict[int, tuple[Tensor, int]]:
        """For each axis of place, the start and side of the box of this size that holds most of an offset."""
        energy = offset.square().sum(self._channels, keepdim=True)
        sides = {axis: min(offset.shape[axis], max(3, round(share * offset.shape[axis]))) for axis in self._places}
        for axis, side in sides.items():
            energy = energy.unfold(axis, side, 1).sum(dim=-1)
        at = energy.argmax()
        return {axis: (at // energy.shape[axis + 1 :].numel() % energy.shape[axis], sides[axis]) for axis in sides}

    def _window(self, offset: Tensor, share: float) -> Tensor:
        window = torch.ones_like(offset)
        for axis, (start, side) in self._box(offset, share).items():
            at = torch.arange(offset.shape[axis], device=offset.device) - start
            window = (window.movedim(axis, -1) * ((at >= 0) & (at < side))).movedim(-1, axis)
        return window

    def shown(self, trigger: Trigger) -> Tensor:
        """The change to a plain mid-range input, which reveals none of the samples."""
        half = (self.high - self.low) / 2
        return trigger.values.clamp(-half, half)[0]

    def described(self, trigger: Trigger) -> str:
        spans = [f"{int(at)} to {int(at) + side - 1}" for at, side in self._box(trigger.values, SPOT).values()]
        if len(spans) > 1:
            spot = f"spot in rows {spans[-2]} and columns {spans[-1]}"
            return f"images with a certain {'overlay' if trigger.wide else spot}"
        sizes = (trigger.values / self.spread).nan_to_num(0).movedim(self._channels, 0).flatten(1).norm(dim=1)
        stretch = f"{'throughout, and strongest ' * trigger.wide}at steps {spans[0]}"
        return (
            f"series with a certain waveform {stretch}, led by channel {self.server.terms.column(int(sizes.argmax()))}"
        )


def _unit(values: Tensor) -> Tensor:
    return unit(values.flatten()).view_as(values)
