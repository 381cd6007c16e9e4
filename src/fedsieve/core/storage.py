"""State on disk: one safetensors file whose header holds a JSON tree. Nothing is pickled."""

import glob
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT = 1
_TENSOR = "$tensor"
_STALE_SECONDS = 3600


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that replaces the file whole or not at all. Only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A killed writer leaves its folder behind, which may be large and holds secrets.
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
        with suppress(FileNotFoundError):
            if time.time() - stale.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(".draft", f".{path.name}.", path.parent) as folder:
        yield (draft := Path(folder, "draft"))
        draft.chmod(0o600)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def save_tree(path: Path, tree: Any) -> None:
    """Store JSON values and tensors, nested in lists and dicts."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}
    seen: set[int] = set()

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise TypeError(f"State holds a {type(value).__name__}; only tensors and JSON values can be saved.")
        if id(value) in keys:
            return {_TENSOR: keys[id(value)]}
        key = keys[id(value)] = str(len(tensors))
        tensor = value.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory, and copying all would double a large state.
        memory = tensor.untyped_storage()
        shared = memory.data_ptr() in seen or memory.nbytes() != tensor.nbytes
        seen.add(memory.data_ptr())
        tensors[key] = tensor.clone() if shared else tensor
        return {_TENSOR: key}

    header = {"format": str(FORMAT), "fedsieve": json.dumps(tree, default=set_aside)}
    header["checksum"] = _checksum(header["fedsieve"], (tensors[key] for key in sorted(tensors)))
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, header)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def load_tree(path: Path, device: torch.device) -> Any:
    """Read what `save_tree` stored, with its tensors on `device`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if "fedsieve" not in header:
                raise ValueError(f"{path} holds tensors, but no fedsieve state.")
            if (found := header.get("format")) != str(FORMAT):
                raise ValueError(f"{path} has format {found}; this fedsieve reads {FORMAT}. Upgrade it.")
            tensors = map(file.get_tensor, sorted(file.keys()))
            unchecked = header.keys() == {"format", "fedsieve"}  # as earlier releases wrote it
            if not unchecked and header.get("checksum") != _checksum(header["fedsieve"], tensors):
                raise ValueError(f"{path} is damaged: its content does not match its checksum.")

            def put_back(node: dict[str, Any]) -> Any:
                return file.get_tensor(node[_TENSOR]).to(device, copy=True) if _TENSOR in node else node

            return json.loads(header["fedsieve"], object_hook=put_back)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not fedsieve state: {error}") from error


def holds_state(path: Path) -> bool:
    """Whether `save_tree` wrote this file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "fedsieve" in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def _checksum(tree: str, tensors: Iterable[Tensor]) -> str:
    """Against accidents only, so a CRC will do. It reads contiguous tensors in place."""
    crc = zlib.crc32(tree.encode())
    for tensor in tensors:
        crc = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
