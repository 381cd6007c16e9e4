"""What a verdict accuses an update of, as JSON values in the user's terms."""

from typing import Any

from torch import Tensor

from fedsieve.core import pictures
from fedsieve.core.terms import Terms
from fedsieve.core.verdict import Verdict


def as_json(verdict: Verdict, terms: Terms) -> dict[str, Any]:
    """The target's name and the trigger, as far as there are any."""
    found: dict[str, Any] = {}
    if verdict.target_label is not None and (name := terms.name(verdict.target_label)):
        found["target_name"] = name
    if verdict.trigger is not None:
        found["trigger"] = _trigger(verdict.trigger.detach().cpu(), terms)
    return found


def _trigger(trigger: Tensor, terms: Terms) -> dict[str, Any]:
    if trigger.ndim == 1 and not trigger.is_floating_point():
        text = terms.text(ids := trigger.tolist())
        return {"tokens": ids} | ({"text": text} if text else {})
    change = trigger.float().nan_to_num(0, 0, 0)
    if change.ndim >= 3:
        return pictures.encode(change.flatten(0, -3).numpy())
    # Columns differ in scale, so a picture's 255 levels would lose the small ones.
    return {"values": _rounded(change.tolist() if change.ndim else [float(change)])} | (
        {"columns": list(terms.columns)} if terms.columns else {}
    )


def _rounded(values: list[Any]) -> list[Any]:
    return [_rounded(value) if isinstance(value, list) else float(f"{value:.4g}") for value in values]
