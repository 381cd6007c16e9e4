"""Libraries that save tensors under other names than the model's, or leave some out."""

import sys
from collections.abc import Mapping
from functools import cached_property
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve.core import uploads
from fedsieve.core.adapters import peft_names
from fedsieve.core.layout import Layout, unwrapped


class Names:
    """Turns a state dict as it was saved into the model's.

    `base` has what an adapter file leaves out. If it is only a part of the model, files are to hold that part.
    """

    def __init__(self, model: nn.Module, base: Mapping[str, Tensor] | None) -> None:
        self.layout = Layout(model)
        self._model = model
        self._tied = [pair for slot in self.layout.slots for pair in permutations(slot.names, 2)]
        state = model.state_dict(keep_vars=True)
        self._state = {name: state[key] for name, key in unwrapped(state).items()}
        sources = {self.layout.source_of(name) for name in unwrapped(base or ())}
        partial = base is not None and not sources.issuperset(slot.source for slot in self.layout.slots)
        self._sent = self.layout.part(base, ()) if base and partial else self.layout
        if base is None:
            self._base = {name: tensor.detach() for name, tensor in self._state.items() if not tensor.requires_grad}
        else:
            self._base = {name: base[key] for name, key in unwrapped(base).items()}

    def restored(self, saved: Any) -> Any:
        """As much of the model's state dict as `saved` stands for."""
        if self._has_all_names(saved):
            return saved
        state = uploads.as_state_dict(self._sent, saved)
        if self._sent.partial:
            return state
        if not isinstance(state, Mapping) or state.keys() == self._state.keys():
            return state
        if self.is_adapter(state):
            adapters = set(self._peft.values())
            rest = {name: tensor for name, tensor in self._base.items() if name not in adapters}
            return uploads.Completed(self._with_tied(rest | self._renamed(state, self._peft)), state)
        if state.keys() & self._transformers.keys():
            state = self._renamed(state, self._transformers)
        return self._with_tied(state)

    def _with_tied(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # safetensors stores tied tensors under one of their names.
        return {name: state[kept] for name, kept in self._tied if kept in state} | dict(state)

    def fitted(self, saved: Any) -> Mapping[str, Tensor] | None:
        """The model's state dict, if `saved` stands for tensors of all its names and shapes."""
        state = self.restored(saved)
        if not self._has_all_names(state):
            return None
        pairs = ((state[key], self._sent.by_name[name]) for name, key in unwrapped(state).items())
        return (
            state if all(isinstance(theirs, Tensor) and theirs.shape == ours.shape for theirs, ours in pairs) else None
        )

    def _has_all_names(self, saved: Any) -> bool:
        named = isinstance(saved, Mapping) and all(isinstance(key, str) for key in saved)
        return named and unwrapped(saved).keys() == self._sent.by_name.keys()

    def is_adapter(self, saved: Any) -> bool:
        return isinstance(saved, Mapping) and not self._peft.keys().isdisjoint(saved)

    def _renamed(self, saved: Mapping[str, Any], table: dict[str, str]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, tensor in saved.items():
            name = table.get(key, key)
            # The shape comes first, as one stored value can pose as billions.
            if name in state and not (tensor.shape == self._state[name].shape and torch.equal(state[name], tensor)):
                raise ValueError(f"it holds two different tensors for {name!r}")
            state[name] = tensor
        return state

    @cached_property
    def _peft(self) -> dict[str, str]:
        return peft_names(self._model, self._state)

    @cached_property
    def _transformers(self) -> dict[str, str]:
        """The model's name for each that transformers 5 changes on saving, to that of its earlier releases."""
        library = sys.modules.get("transformers.core_model_loading")
        if library is None or not isinstance(self._model, sys.modules["transformers"].PreTrainedModel):
            return {}
        state = {name: tensor.detach() for name, tensor in self._state.items()}
        names = {id(tensor): name for name, tensor in state.items()}
        saved = library.revert_weight_conversion(self._model, dict(state))
        return {key: names[id(tensor)] for key, tensor in saved.items() if id(tensor) in names}
