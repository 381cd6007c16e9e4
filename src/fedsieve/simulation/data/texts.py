"""Text as token ids: one padded row for each text to classify, or windows of running text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.examples import IGNORED, Examples

Tokenizer = Any  # `Words`, or one from transformers


@dataclass(frozen=True, kw_only=True)
class Text(Dataset):
    tokenizer: Tokenizer

    def names(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer} | (super().names() if self.kind == "text" else {})


def bare(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text, with no marks around it."""
    return tokenizer.encode(text, add_special_tokens=False)


def frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The marks that a tokenizer puts before and after each text, such as [CLS] and [SEP]."""
    framed, inner = tokenizer.encode("a"), bare(tokenizer, "a")
    start = framed.index(inner[0])
    return framed[:start], framed[start + len(inner) :]


def padded(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> Tensor:
    """N x `length` ids. A longer text loses its end."""
    opening, closing = frame(tokenizer)
    room = length - len(opening) - len(closing)
    ids = np.full((len(texts), length), tokenizer.pad_token_id)
    for row, text in zip(ids, texts, strict=True):
        tokens = opening + bare(tokenizer, text)[:room] + closing
        row[: len(tokens)] = tokens
    return torch.from_numpy(ids)


def windows(tokenizer: Tokenizer, texts: np.ndarray, groups: Tensor | None, length: int) -> Examples:
    """Each group's texts, joined and cut into windows. A position's label is the next token, if that is known."""
    owners = np.zeros(len(texts), dtype=int) if groups is None else groups.numpy()
    parts = {}
    for owner in np.unique(owners).tolist():
        ids = torch.tensor(bare(tokenizer, " ".join(texts[owners == owner])))
        if len(ids) > length:
            parts[owner] = ids.unfold(0, length + 1, length)
    if not parts:
        raise ValueError(f"it has too little text for a window of data.length = {length} tokens")
    ids = torch.cat(list(parts.values()))
    # A model that answered "unknown" would often be right, and of no use.
    labels = (
        ids[:, 1:]
        if tokenizer.unk_token_id is None
        else ids[:, 1:].where(ids[:, 1:] != tokenizer.unk_token_id, IGNORED)
    )
    owned = torch.cat([torch.full((len(part),), owner) for owner, part in parts.items()])
    return Examples(ids[:, :-1].contiguous(), labels.contiguous(), None if groups is None else owned)
