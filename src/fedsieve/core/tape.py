"""The part of one forward pass that depends on some tensors, recorded so that it can be run again alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary


def memory_of(tensor: Tensor) -> int | None:
    """What a tensor has in common with its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else None


@dataclass(frozen=True)
class _Made:
    """Stands for a tensor that a step gives."""

    step: int
    place: int


@dataclass(frozen=True)
class _Step:
    call: Callable[..., Any]
    arguments: list[Any]
    nesting: pytree.TreeSpec
    plain_results: list[Any]


class Tape(TorchFunctionMode):
    """Records each call that the `moving` tensors reach. All else that those calls take is kept as it was."""

    def __init__(self, moving: Iterable[Tensor]) -> None:
        super().__init__()
        self._moving = set(map(memory_of, moving)) - {None}
        self._steps: list[_Step] = []
        self._made = WeakIdKeyDictionary()
        self._last_uses: dict[int, int] = {}
        self._kept: dict[int, tuple[Tensor, int]] = {}  # with the count of changes that each had seen
        self._result: _Made | None = None
        self._left_torch = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, nesting = pytree.tree_flatten((args, kwargs or {}))
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        kept = [tensor for tensor in tensors if tensor not in self._made and memory_of(tensor) not in self._moving]
        if len(kept) == len(tensors):
            return func(*args, **(kwargs or {}))
        for tensor in kept:
            self._kept.setdefault(id(tensor), (tensor, tensor._version))
        step = len(self._steps)
        arguments = [self._made.get(each, each) if isinstance(each, Tensor) else each for each in arguments]
        self._last_uses |= {each.step: step for each in arguments if isinstance(each, _Made)}
        results = pytree.tree_leaves(output := func(*args, **(kwargs or {})))
        for place, result in enumerate(results):
            if isinstance(result, Tensor):
                self._made[result] = _Made(step, place)
        self._left_torch |= any(isinstance(result, np.ndarray) for result in results)
        self._steps.append(_Step(func, arguments, nesting, _plain(results)))
        return output

    def ends_in(self, result: Tensor) -> bool:
        """Close the recording, and say whether it can be played: not if what it keeps was overwritten."""
        self._result = self._made.get(result)
        intact = all(tensor._version == version for tensor, version in self._kept.values())
        return self._result is not None and intact and not self._left_torch

    @property
    def size(self) -> int:
        """The bytes that it keeps alive, besides the model's own."""
        return sum(tensor.nbytes for tensor, _ in self._kept.values() if not isinstance(tensor, nn.Parameter))

    def play(self) -> Tensor | None:
        """The result for the present values of the moving tensors. None if the model would now take another path."""
        assert self._result is not None
        made: dict[int, list[Any]] = {}
        for at, step in enumerate(self._steps):
            arguments = [made[each.step][each.place] if isinstance(each, _Made) else each for each in step.arguments]
            args, kwargs = pytree.tree_unflatten(arguments, step.nesting)
            made[at] = pytree.tree_leaves(step.call(*args, **kwargs))
            if _plain(made[at]) != step.plain_results:
                return None
            made = {key: made[key] for key in made if self._last_uses.get(key, 0) > at or key == self._result.step}
        return made[self._result.step][self._result.place]


def _plain(results: list[Any]) -> list[Any]:
    """What Python code could branch on, such as a size or an `item()`."""
    return [None if isinstance(result, Tensor) else result for result in results]
