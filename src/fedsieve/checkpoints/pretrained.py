"""The folders that `save_pretrained` writes, in transformers and in peft."""

import json
import re
from pathlib import Path
from typing import Any

from fedsieve.checkpoints import formats
from fedsieve.checkpoints.limits import Limits

_INDEX = ".index.json"
# In the order in which `from_pretrained` looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors" + _INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _INDEX,
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_CONFIGS = ("config.json", "adapter_config.json")
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.\w+")
_LARGEST_INDEX = 16 << 20


def is_saved(folder: Path) -> bool:
    """Whether `save_pretrained` wrote here. A lone model.safetensors may be anybody's."""
    names = {path.name for path in folder.iterdir()}
    return not names.isdisjoint(_WEIGHTS) and any(name in _CONFIGS or name.endswith(_INDEX) for name in names)


def is_part(file: Path) -> bool:
    """Whether `save_pretrained` gives its files such a name."""
    return file.name in (*_WEIGHTS, *_CONFIGS) or bool(_SHARD.fullmatch(file.name))


def parts(path: Path) -> list[Path]:
    """The files that make up a checkpoint: itself, a folder's weights, or an index and then its shards."""
    if path.is_dir():
        if not (found := [path / name for name in _WEIGHTS if (path / name).is_file()]):
            raise ValueError(f"the folder holds none of {', '.join(_WEIGHTS)}")
        path = found[0]
    return [path, *_shards(path)] if path.name.endswith(_INDEX) else [path]


def _shards(index: Path) -> list[Path]:
    if index.stat().st_size > _LARGEST_INDEX:
        raise ValueError(f"{index.name} has more than {_LARGEST_INDEX:,} bytes")
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).name != name]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{index.name} is not an index of shards") from error
    if outside:
        raise ValueError(f"{index.name} names {outside[0]!r}, which is outside its folder")
    if absent := next((name for name in names if not (index.parent / name).is_file()), None):
        raise ValueError(f"the shard {absent!r} is missing")
    return [index.parent / name for name in names]


def load(path: Path, limits: Limits) -> Any:
    """All that a file holds, or the weights in a folder. The limits hold for all shards together."""
    first, *shards = parts(path)
    if not shards:
        return formats.load(first, limits)
    limits.check_entries(len(shards))
    limits.check(sum(shard.stat().st_size for shard in shards), "the shards have")
    state: dict[str, Any] = {}
    size = 0
    for shard in shards:
        tensors = formats.load(shard, limits)
        limits.check(size := size + sum(tensor.nbytes for tensor in tensors.values()), "the shards unpack to")
        if repeated := state.keys() & tensors.keys():
            raise ValueError(f"{min(repeated)!r} is in two shards")
        state |= tensors
    return state
