"""Independent random streams, each named by a path of keys."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*keys: object) -> int:
    """A 63-bit seed that reveals nothing about the keys."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def generator(*keys: object) -> torch.Generator:
    """A generator on the CPU, so that every device gets the same draws."""
    return torch.Generator().manual_seed(derive(*keys))


@contextmanager
def seeded_globals(device: torch.device, *keys: object) -> Iterator[None]:
    """Seed the global generators, which dropout and initialisers use, and put them back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(derive(*keys))
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(derive(*keys))
        yield
