"""Running many weight vectors on the same inputs, with one pass through the model's frozen front."""

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fedsieve.core.inputs import Parts, Samples
from fedsieve.core.replica import Replica
from fedsieve.core.tape import Tape, memory_of

_MOST_BYTES = 1 << 28  # of the front's results; batches beyond that are run in full


class SharedFront:
    """Gives the logits of fixed samples under any weights, which it loads into the replica.

    What no travelling tensor reaches is computed in the first call alone, if the blueprint `shares_front`. The logits
    of all calls can be differentiated together by the samples, in one backward pass.
    """

    def __init__(self, replica: Replica, samples: Samples) -> None:
        self._replica, self._batches = replica, replica.batches(samples)
        self._moving = [replica.tensor(slot) for slot in replica.blueprint.layout.moving]
        self._memory = set(map(memory_of, self._moving)) - {None}
        self._tapes: dict[tuple[int, bool, bool], Tape | None] = {}
        self._room = _MOST_BYTES if replica.blueprint.shares_front else -1

    def __call__(self, weights: Tensor) -> Tensor:
        self._replica.load(weights)
        with saved_tensors_hooks(self._safe_from_loads, lambda tensor: tensor):
            return torch.cat([self._logits(at, batch) for at, batch in enumerate(self._batches)])

    def _safe_from_loads(self, saved: Tensor) -> Tensor:
        """The backward pass needs these weights, and the next call overwrites them."""
        return saved.detach().clone() if memory_of(saved) in self._memory else saved.detach()

    def _logits(self, at: int, batch: Parts) -> Tensor:
        key = at, torch.is_grad_enabled(), torch.is_autocast_enabled(self._replica.blueprint.layout.device.type)
        if key not in self._tapes and self._room >= 0:
            with Tape(self._moving) as recording:
                logits = self._replica(batch)
            self._room -= recording.size
            self._tapes[key] = recording if self._room >= 0 and recording.ends_in(logits) else None
            return logits
        if (tape := self._tapes.get(key)) and (played := tape.play()) is not None:
            return played
        self._tapes[key] = None
        return self._replica(batch)
