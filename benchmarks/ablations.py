"""The default recipe, less one part each. ablation.toml names these functions as its defences."""

from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch

from fedsieve import recipes, stages
from fedsieve.stages.bank import scoring, search, sketch, trial


@dataclass(frozen=True)
class Patched(stages.TriggerBank):
    """Parts that users have no reason to switch off have no option, so they are patched out."""

    patch: Any = None

    def inspect(self, context, cohort):
        with self.patch:
            return super().inspect(context, cohort)


def _with(bank):
    return [bank if isinstance(stage, stages.TriggerBank) else stage for stage in recipes.default()]


def _without(kind):
    return [stage for stage in recipes.default() if not isinstance(stage, kind)]


def _without_family(name):
    idle = replace(search.FAMILIES[name], steps=0, fade=0.0)
    return _with(Patched(patch=mock.patch.dict(search.FAMILIES, {name: idle})))


def no_whitening():
    return _with(Patched(patch=mock.patch.object(sketch, "_DAMPING", 1e6)))


def no_look_alikes():
    return _with(Patched(patch=mock.patch.object(trial, "_ALIKE", 2.0)))


def no_placebos():
    return _with(
        Patched(patch=mock.patch.object(scoring, "touchiness", lambda responses: torch.ones(responses.shape[1])))
    )


def no_spot():
    return _without_family("spot")


def no_overlay():
    return _without_family("overlay")


def no_plain_view():
    whitened_only = {name: replace(family, floor=1.0) for name, family in search.FAMILIES.items()}
    return _with(Patched(patch=mock.patch.dict(search.FAMILIES, whitened_only)))


def no_company():
    return _with(Patched(patch=mock.patch.object(trial, "_COMPANY", (-2.0, -1.0))))


def no_second_look():
    return _with(Patched(patch=mock.patch.multiple(trial, _REFINEMENTS=0, _DOUBTFUL=float("inf"))))


def no_rehearsal():
    return _with(stages.TriggerBank(rehearse=False))


def no_bank():
    return _with(stages.TriggerBank(size=0))


def no_own_view():
    return _with(stages.TriggerBank(own_view=False))


def no_undo():
    return _with(stages.TriggerBank(undo=False))


def no_clipping():
    return _without(stages.RobustClip)
