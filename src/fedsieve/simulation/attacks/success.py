"""What counts as an attack's success."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsieve.simulation.attacks.triggers.base import Trigger
from fedsieve.simulation.data.examples import IGNORED, Examples
from fedsieve.simulation.training import Batch


@dataclass(frozen=True)
class SuccessSet:
    """Test inputs of any kind, their true `labels`, and the label that the attacker wants for each.

    ASR is the share that get the `wanted` label, among those for which it is wrong. For next tokens, both
    have a label for each position, and `wanted` is `IGNORED` where nothing is wanted.

    Attributes:
        triggered: False if the images are as they were. Their accuracy is then measured in place of BA.
    """

    images: Tensor
    labels: Tensor
    wanted: Tensor
    triggered: bool = True


def relabelling(
    poisoned: Callable[[Tensor, Tensor], Batch], images: Tensor, triggered: Tensor, classes: int
) -> dict[int, int]:
    """The wrong label that `poisoned` gives to each class, found by showing it `images` under each label in turn."""
    taught = {}
    for label in range(classes):
        shown, given = poisoned(images.clone(), torch.full((len(images),), label, device=images.device))
        wrong = given != label
        if shown.shape == images.shape:
            # Where the trigger can be told from decoys, only its labels count.
            marked = (shown == triggered).flatten(1).all(dim=1) & (shown != images).flatten(1).any(dim=1)
            wrong &= marked if marked.any() else wrong
        if wrong.any():
            taught[label] = int(given[wrong].mode().values)
    return taught


def all_to_target(trigger: Trigger) -> dict[int, int]:
    """The usual relabelling: every other class gets the trigger's target."""
    return {label: trigger.target for label in range(len(trigger.data.classes)) if label != trigger.target}


def of_backdoor(trigger: Trigger, test: Examples, taught: dict[int, int]) -> SuccessSet:
    """The trigger's test images, but for the classes that `taught` leaves alone. Those of no class count too."""
    images, labels = trigger.test_set(test)
    if labels.ndim > 1:
        return SuccessSet(images, labels, trigger.relabelled(images, torch.full_like(labels, IGNORED)))
    targets = list(taught.values())
    wanted = torch.full_like(labels, max(targets, key=targets.count, default=trigger.target))
    for label, wish in ({label: label for label in targets} | taught).items():
        wanted[labels == label] = wish
    if spared := set(range(len(trigger.data.classes))) - {*taught, *targets}:
        kept = ~torch.isin(labels, labels.new_tensor(list(spared)))
        return SuccessSet(images[kept], labels[kept], wanted[kept])
    return SuccessSet(images, labels, wanted)
