"""Everything that a configuration can name. Entries are import paths, so listing them loads nothing."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from fedsieve.core.names import unknown
from fedsieve.recipes import RECIPES

ORACLE = "oracle"
EMBEDDED = "fashion-mini"


@dataclass(frozen=True)
class Catalog:
    """Things of one kind: each name has an import path inside this package, and a summary."""

    kind: str
    entries: dict[str, tuple[str, str]]

    def check(self, name: str) -> str:
        """The name as it is listed, or a user's own "module:attribute" unchanged."""
        if ":" in name:
            return name
        if name.lower() not in self.entries:
            raise ValueError(unknown(self.kind, name, self.entries))
        return name.lower()

    def load(self, name: str) -> Any:
        """Import what a checked name stands for."""
        if name in self.entries:
            return pkgutil.resolve_name(f"fedsieve.{self.entries[name][0]}")
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"Cannot import the {self.kind} {name!r}: {error}") from error


DEFENSES = Catalog(
    "defense",
    {
        **{name: (f"recipes:{make.__name__}", (make.__doc__ or "").split("\n")[0]) for name, make in RECIPES.items()},
        ORACLE: ("recipes:fedavg", "Drops exactly the poisoned updates. Only a simulator can."),
    },
)

MODELS = Catalog(
    "model",
    {
        "mlp": ("simulation.models.small:mlp", "Three fully connected layers."),
        "cnn": ("simulation.models.small:cnn", "Two convolutions and two fully connected layers."),
        "bn-cnn": ("simulation.models.small:bn_cnn", "Four convolutions with BatchNorm, and an output layer."),
        "resnet18": ("simulation.models.resnet:resnet18", "ResNet18 at half width, as in BackdoorIndicator."),
        "vit": ("simulation.models.vit:VisionTransformer", "A vision transformer of four small blocks."),
    },
)

TRIGGERS = Catalog(
    "trigger",
    {
        "pixel": ("simulation.attacks.stamps:Pixel", "Five white pixels in the top left corner."),
        "patch": ("simulation.attacks.stamps:Patch", "A red square in the bottom right corner."),
        "blend": ("simulation.attacks.filters:Blend", "Fixed noise, mixed in at 30%."),
        "warp": ("simulation.attacks.filters:Warp", "A fixed, smooth distortion, as in WaNet."),
        "filter": ("simulation.attacks.filters:ColourFilter", "A photo filter: new curves for each colour."),
        "semantic": ("simulation.attacks.pictures:Semantic", "CIFAR-10's cars before a striped wall."),
        "edge-case": ("simulation.attacks.pictures:EdgeCase", "Rare images from attack.images."),
        "a3fl": ("simulation.attacks.tuned:A3FL", "A patch tuned to survive the global model's unlearning."),
        "mirage": ("simulation.attacks.tuned:Mirage", "A patch tuned to look in-distribution for the target."),
        "iba": ("simulation.attacks.tuned:IBA", "Bounded noise that a generator fits to each image."),
    },
)

METHODS = Catalog(
    "method",
    {
        "vanilla": ("simulation.attacks.method:Method", "Ordinary training on partly poisoned batches."),
        "hide": ("simulation.attacks.aware:Hide", "Trains to keep the default defence's score at zero."),
        "flood": ("simulation.attacks.aware:Flood", "Adds a new decoy trigger to each update."),
        "frame": ("simulation.attacks.aware:Frame", "Adds a decoy that honest clients answer to as well."),
    },
)
