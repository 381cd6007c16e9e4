"""timm's ResNet18 for ImageNet, in this package's own layers: timm itself needs torchvision."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from fedsieve.simulation.models.resnet import resnet18_full

FEATURES = 512
_LEVELS = {f"layer{1 + block // 2}.{block % 2}.": f"{2 + block}." for block in range(8)}
_PARTS = {"conv1": "first.0", "bn1": "first.1", "conv2": "second.0", "bn2": "second.1", "downsample": "shortcut"}


def is_named(name: str) -> bool:
    """Whether this is a name such as timm/resnet18.a1_in1k, or a folder's that ends so."""
    return Path(name).parent.name == "timm" and Path(name).name.startswith("resnet18.")


def backbone(name: str) -> nn.Module:
    """All but the last layer, with the weights of that name."""
    layers = list(resnet18_full((3, 224, 224), 1).children())[:-1]
    stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64))
    model = nn.Sequential(stem, nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)), *layers[2:])
    file = "model.safetensors"
    weights = load_file(Path(name, file) if Path(name).is_dir() else hf_hub_download(name, file))
    model.load_state_dict({_renamed(key): tensor for key, tensor in weights.items() if not key.startswith("fc.")})
    return model


def _renamed(key: str) -> str:
    if not (level := next((level for level in _LEVELS if key.startswith(level)), None)):
        return key.replace("conv1", "0.0").replace("bn1", "0.1")
    part, _, rest = key.removeprefix(level).partition(".")
    return f"{_LEVELS[level]}{_PARTS[part]}.{rest}"
