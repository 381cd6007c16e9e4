"""Bringing state that an earlier release saved into today's form."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from fedsieve.core import ledger, trees


def upgraded(stored: Mapping[str, Any], recipe: Sequence[str]) -> Mapping[str, Any]:
    """A defence's state as this release keeps it, for a defence of these stages."""
    return stored if "ledger" in stored["state"] else _from_before_the_ledger(trees.copied(dict(stored)), recipe)


def _from_before_the_ledger(stored: dict[str, Any], recipe: Sequence[str]) -> dict[str, Any]:
    """Up to 0.2, the trigger bank kept the pulls itself, and `Relearn` stood where `Guard` does."""
    state, entries = stored["state"], {}
    steps = []
    for name, own in zip(stored["recipe"], state["stages"], strict=True):
        if name == "TriggerBank":
            for place, pull in enumerate(own.pop("owed", [])):
                entries[f"owed {place}"] = _entry(state["rounds"], "unknown", pull, convicted=True)
            for update in (update for update in own.get("updates", []) if "pull" in update):
                entry = _entry(update["round"], _id(update["client"]), update.pop("pull"), convicted=False)
                entries[ledger.key(update["round"], update["client"])] = entry
        if name != "Relearn":
            steps.append((name, own))
        elif "Guard" in recipe:
            steps.append(("Guard", {}))
    stored["recipe"], state["stages"] = [name for name, _ in steps], [own for _, own in steps]
    # With no marks, the next weights are taken to hold them all, as that release did.
    state["ledger"] = {"entries": entries, "marks": [], "held": list(entries)}
    return stored


def _entry(number: int, client: object, pull: object, convicted: bool) -> dict[str, Any]:
    return {"round": number, "client": client, "pull": pull, "convicted": convicted}


def _id(name: str) -> object:
    try:
        return ast.literal_eval(name)
    except (ValueError, SyntaxError):
        return name
