"""State as a tree of lists and dicts, with tensors and JSON values for leaves."""

import copy
from typing import Any

from torch import Tensor


def copied(tree: Any) -> Any:
    """Copy lists and dicts, and share the tensors, which stages replace and never modify."""
    if isinstance(tree, dict):
        return {key: copied(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [copied(value) for value in tree]
    return tree if isinstance(tree, Tensor) else copy.copy(tree)
