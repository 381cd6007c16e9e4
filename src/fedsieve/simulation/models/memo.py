"""A frozen backbone's output, computed once for each example."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_VALUES = 1 << 27


class Memo:
    """Knows examples by their content, so that triggered ones are remembered too. Lanes may share one."""

    def __init__(self) -> None:
        self._rows: dict[bytes, Tensor] = {}

    def __call__(self, features: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if inputs.requires_grad:  # a trigger is being tuned
            return features(inputs)
        keys = [hashlib.sha256(row).digest() for row in inputs.contiguous().numpy()]
        rows = {key: self._rows[key] for key in keys if key in self._rows}
        if new := {key: at for at, key in enumerate(keys) if key not in rows}:
            found = features(inputs[list(new.values())])
            rows.update(zip(new, found, strict=True))
            if len(self._rows) * found[0].numel() < _MOST_VALUES:
                self._rows.update(rows)
        return torch.stack([rows[key] for key in keys])
