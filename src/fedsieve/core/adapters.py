"""The names under which peft hands out a model's adapter."""

import re
from collections.abc import Collection

from torch import nn

_PREFIX = "base_model.model."


def peft_names(model: nn.Module, names: Collection[str]) -> dict[str, str]:
    """The model's name for each of peft's, which lack the adapter's name. With several adapters, none is known."""
    configs = filter(None, (getattr(layer, "peft_config", None) for layer in model.modules()))
    adapter, *others = next(configs, ["default"])
    if others:
        return {}
    part = rf"\.{re.escape(adapter)}(?=\.|$)"
    cuts = (part, rf"\.modules_to_save{part}", rf"(?<=magnitude_vector){part}\.weight")
    table = {re.sub(cut, "", name): name for cut in cuts for name in names if re.search(cut, name)}
    table |= {_PREFIX + key: name for key, name in table.items()}
    return {key: name for key, name in table.items() if key not in names}
