"""Single files: safetensors, NumPy's and PyTorch's, told apart by their content."""

import io
import math
import tempfile
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedsieve.checkpoints import pickles
from fedsieve.checkpoints.limits import Limits
from fedsieve.core import storage

SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar")

_OLD_PYTORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_loading = threading.Lock()  # PyTorch has one list of safe globals for the whole process


def kind(path: Path) -> str | None:
    """The checkpoint format that a file begins as, if any."""
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "npz" if first_member.endswith(b".npy") else "pytorch" if first_member.endswith(b".pkl") else "zip"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return "old pytorch" if _OLD_PYTORCH in head[:32] else None


def load(path: Path, limits: Limits) -> Any:
    """All that a file holds."""
    if not path.is_file():
        raise ValueError("there is no such file")
    limits.check(path.stat().st_size, "the file has")
    found = kind(path)
    if found == "safetensors":
        return safetensors.torch.load_file(path)
    if found == "old pytorch":
        raise ValueError("the file has the format from before PyTorch 1.6: save it again with torch.save's defaults")
    if not found or not zipfile.is_zipfile(path):
        raise ValueError("the file is not safetensors, an .npz or a PyTorch checkpoint, or it is cut short")
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limits.check(sum(member.file_size for member in members), "the file unpacks to")
        limits.check_entries(len(members))
        if found == "npz":
            return {m.filename.removesuffix(".npy"): read_npy(_unpacked(archive, m)) for m in members}
        return _load_pytorch(path, archive, limits)


def _load_pytorch(path: Path, archive: zipfile.ZipFile, limits: Limits) -> Any:
    members = archive.infolist()
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise ValueError("the file is a TorchScript program, not only weights: save a state_dict()")
    pickled = [member for member in members if member.filename.lower().endswith(".pkl")]
    # Mapped into memory, compressed bytes would be taken for weights.
    if not pickled or any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("the file is a zip archive, but not as NumPy or PyTorch writes one")
    stand_ins: dict[str, Any] = {}
    for member in pickled:
        stand_ins |= pickles.screen(_unpacked(archive, member), limits)
    safe: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
    with _loading, torch.serialization.safe_globals(safe):
        if path.suffix != ".safetensors":
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        with tempfile.TemporaryDirectory() as folder:  # torch.load would believe the suffix
            (link := Path(folder, "checkpoint")).symlink_to(path.resolve())
            return torch.load(link, "cpu", weights_only=True, mmap=True)


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    # Only these two methods stop at the size that the directory claims.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("the file is compressed in a way that NumPy and PyTorch do not use")
    with archive.open(member) as file:
        return file.read(member.file_size)


def read_npy(content: bytes) -> Tensor:
    """The array in the bytes of an .npy file. The shape that its header claims must fit what follows."""
    file: IO[bytes] = io.BytesIO(content)
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if dtype.kind not in "buif" or math.prod(shape) * dtype.itemsize != len(content) - file.tell():
        raise ValueError("an array is cut short, or does not hold plain numbers")
    array = np.load(io.BytesIO(content))
    return torch.from_numpy(array.astype(dtype.newbyteorder("="), copy=False))


def check_writable(path: Path) -> None:
    if not path.name.lower().endswith(SUFFIXES):
        raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES)}.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a file.")


def encode(path: Path, weights: Mapping[str, Tensor]) -> bytes:
    """A state dict in the format that the suffix names."""
    check_writable(path)
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in weights.items()}
    content = io.BytesIO()
    if path.suffix.lower() == ".safetensors":
        content.write(safetensors.torch.save(tensors))
    elif path.suffix.lower() == ".npz":
        arrays = {name: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for name, t in tensors.items()}
        np.savez(content, **arrays)  # type: ignore[arg-type]
    else:
        torch.save(tensors, content)
    return content.getvalue()


def write(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Store a state dict atomically, in the format that the suffix names."""
    storage.write_atomically(path, encode(path, weights))
