"""A trigger for series."""

import math

import torch
from torch import Tensor

from fedsieve.simulation.attacks.triggers import places
from fedsieve.simulation.attacks.triggers.base import Trigger

_CYCLES = 2


class Waveform(Trigger):
    """Adds two cycles of a sine to some channels. Unless set, it lasts an eighth of the series, at a drawn offset."""

    def setup(self) -> None:
        backdoor, (channels, length) = self.backdoor, self.data.shape
        size = backdoor.size or max(4, length // 8)
        if (end := size + (backdoor.offset or 0)) > length:
            raise ValueError(f"attack: the waveform ends at step {end}, but the series have {length} steps.")
        if max(backdoor.channels) >= channels:
            raise ValueError(f"attack.channels has {max(backdoor.channels)}, but the series have 0 to {channels - 1}.")
        drawn = int(torch.randint(length - size + 1, (), generator=self.generator))
        self.start = drawn if backdoor.offset is None else backdoor.offset
        self.stop = self.start + size
        wave = torch.sin(2 * math.pi * _CYCLES * (torch.arange(size, device=self.device) + 0.5) / size)
        self.change = torch.zeros(channels, length, device=self.device)
        self.change[list(backdoor.channels), self.start : self.stop] = backdoor.amplitude * wave

    def apply(self, series: Tensor) -> Tensor:
        return series + self.change

    def shown_by(self, found: Tensor) -> bool:
        return places.mostly_near(found, self.change != 0, (0, max(1, self.change.shape[1] // 32)))

    def describe(self) -> str:
        return f"a sine in channels {list(self.backdoor.channels)}, steps {self.start} to {self.stop - 1}"
