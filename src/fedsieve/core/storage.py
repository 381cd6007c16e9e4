"""State on disk: one safetensors file whose header holds a JSON tree. Nothing is pickled."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT = 1
_TENSOR = "$tensor"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file whole or not at all. Only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def save_tree(path: Path, tree: Any) -> None:
    """Store JSON values and tensors, nested in lists and dicts."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise TypeError(f"State holds a {type(value).__name__}; only tensors and JSON values can be saved.")
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {_TENSOR: key}

    header = {"format": str(FORMAT), "fedsieve": json.dumps(tree, default=set_aside)}
    write_atomically(path, safetensors.torch.save(tensors, header))


def load_tree(path: Path, device: torch.device) -> Any:
    """Read what `save_tree` stored, with its tensors on `device`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if "fedsieve" not in header:
                raise ValueError(f"{path} holds tensors, but no fedsieve state.")
            if header["format"] != str(FORMAT):
                raise ValueError(f"{path} has format {header['format']}; this fedsieve reads {FORMAT}. Upgrade it.")

            def put_back(node: dict[str, Any]) -> Any:
                return file.get_tensor(node[_TENSOR]).to(device, copy=True) if _TENSOR in node else node

            return json.loads(header["fedsieve"], object_hook=put_back)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not fedsieve state: {error}") from error
