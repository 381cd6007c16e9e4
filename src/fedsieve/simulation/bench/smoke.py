"""Any scenario at a size that runs in a second with no data file. Its results mean nothing."""

import copy
from typing import Any

from fedsieve.simulation import catalog

_COHORT = 6
_BUDGETS: dict[str, dict[str, int]] = {
    "indicator": {"size": 20, "epochs": 1},
    "indicator-flame": {"epochs": 1},
    "deepsight": {"noise_images": 8},
    "neural-cleanse": {"passes": 1, "batches": 1},
    "tabor": {"passes": 1, "batches": 1},
}


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """The same defences, attack methods and studies, on the embedded images and a small model."""
    settings = copy.deepcopy(settings)
    settings |= {
        "rounds": 1,
        "data": {"size": 12, "train_images": 120, "test_images": 30},
        "model": {"name": "bn-cnn"},
        "warmup": {},
    }
    server = settings.setdefault("server", {})
    server |= {"samples": min(server.get("samples", 16), 16), "ood": catalog.NOISE, "ood_images": 20}
    federation = settings.setdefault("federation", {})
    cohort = min(federation.get("per_round", _COHORT), _COHORT)
    federation |= {"clients": cohort, "per_round": cohort}
    settings["training"] = settings.get("training", {}) | {"epochs": 1}
    for name, budget in _BUDGETS.items():
        settings.setdefault("options", {}).setdefault(name, {}).update(budget)
    if attack := settings.get("attack"):
        attack |= {"start": 1, "epochs": 1, "style": "honest", "per_round": min(attack.get("per_round", 1), 2)}
        attack.pop("size", None)
        if attack.get("trigger") in catalog.TRIGGERS.takes:  # it is for another kind of data
            for setting in ("trigger", "values", "offset", "channels", "amplitude", "text", "brings"):
                attack.pop(setting, None)
        if attack.get("trigger") in ("semantic", "edge-case"):
            attack |= {"trigger": "edge-case", "images": catalog.EMBEDDED}
    return settings
