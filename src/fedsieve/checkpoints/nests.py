"""Finding the weights among all that a training script saved."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fedsieve.core.layout import unwrapped

_USUAL = ("state_dict", "model", "model_state_dict")
Place = tuple[str, ...]


def weights(loaded: Any, fitted: Callable[[Any], Mapping[str, Any] | None], tell: Callable[[str], None]) -> Any:
    """The nest that holds the weights, as `fitted` returns it. If it gives None for all, the likeliest one as it is."""
    nests = dict(_nests(loaded, ()))
    fits = {place: state for place, nest in nests.items() if (state := fitted(nest)) is not None}
    usual = [place for place in nests if place and set(place) <= set(_USUAL)]
    usual.sort(key=lambda place: (place not in fits, [_USUAL.index(key) for key in place]))
    if not fits and not usual:
        return max(nests.values(), key=len, default=loaded)
    chosen = usual[0] if usual else next(iter(fits))
    if chosen not in fits:
        return nests[chosen]
    if others := [place for place in fits if place != chosen and not _same(fits[place], fits[chosen])]:
        if not usual:
            raise ValueError(f"it holds several models, under {_named([chosen, *others])}: save the one that counts")
        tell(f"The weights under {_named([chosen])} were read, and not those under {_named(others)}.")
    return fits[chosen]


def _nests(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Each container that holds a tensor itself."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else list(enumerate(value))
        if any(isinstance(item, Tensor) for _, item in items):
            yield place, value
        for key, item in items:
            if isinstance(key, str | int):
                yield from _nests(item, (*place, str(key)[:80]))


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    keys = unwrapped(second)
    return all(torch.equal(first[key], second[keys[name]]) for name, key in unwrapped(first).items())


def _named(places: list[Place]) -> str:
    return " and ".join(repr("/".join(place)) for place in places[:4])
