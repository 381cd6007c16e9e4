"""The recent updates that the bank remembers, and having those undone that it convicts later."""

from typing import Any

import torch
from torch import Tensor

from fedsieve.core import ledger
from fedsieve.core.cohort import Cohort
from fedsieve.core.stage import Context
from fedsieve.core.verdict import ClientId

_FLAGGED_KEPT = 8
_COPY, _ECHO = 0.9999, 0.9  # cosines

Entry = dict[str, Any]


def remember(entries: list[Entry], sketches: dict[ClientId, Tensor], number: int) -> dict[ClientId, int]:
    """Add the round's updates, and return their positions. Ordering them by content keeps ids out of verdicts.

    Copies share an entry, and near-copies are marked. Counted singly, they would make honest updates seem all
    alike, and any other suspect.
    """
    positions: dict[ClientId, int] = {}
    # An update that changes nothing teaches nothing.
    if not (clients := sorted((c for c in sketches if sketches[c].any()), key=lambda c: float(sketches[c].sum()))):
        return positions
    stacked = torch.stack([sketches[client] for client in clients])
    for at, (client, sketch) in enumerate(zip(clients, stacked, strict=True)):
        likeness, nearest = max(zip((stacked[:at] @ sketch).tolist(), range(at), strict=True), default=(0, 0))
        if likeness > _COPY:
            positions[client] = positions[clients[nearest]]
            entries[positions[client]].setdefault("copies", []).append(repr(client))
        else:
            positions[client] = len(entries)
            entries.append({"client": repr(client), "round": number, "sketch": sketch.bfloat16(), "flagged": False})
            entries[-1]["echo"] = likeness > _ECHO
    return positions


def about_copies(entries: list[Entry], number: int) -> list[str]:
    return [
        f"Clients {', '.join(sorted([entry['client'], *entry['copies']]))} sent identical uploads. "
        "Unless they collude, one model was shared among them, as by state_dict() with no copy."
        for entry in entries
        if entry["round"] == number and "copies" in entry
    ]


def settle(context: Context, flags: list[bool], memory: int, undo: bool) -> None:
    """Have the newly flagged updates undone, and forget the oldest."""
    entries = context.state["updates"]
    for entry in (entry for entry, flagged in zip(entries, flags, strict=True) if flagged and not entry["flagged"]):
        entry["flagged"] = True
        held = [name for name in _keys(entry) if undo and context.ledger.convict(name)]
        if entry["round"] < context.round and not held:
            context.notes.append(
                f"The update of client {entry['client']} in round {entry['round']} answers to a trigger, "
                "and stays as it is: the weights hold no known share of it."
            )
    convicted = [entry for entry in entries if entry["flagged"]][-_FLAGGED_KEPT:]
    unflagged = [entry for entry in entries if not entry["flagged"]][-memory:]
    context.state["updates"] = convicted + unflagged
    context.ledger.watch(name for entry in unflagged if undo for name in _keys(entry))


def forget_refused(context: Context, cohort: Cohort) -> None:
    """What another stage refused in this round is no picture of honest behaviour."""
    entered = {ledger.key(context.round, repr(client)) for client in cohort}
    context.state["updates"] = [
        entry
        for entry in context.state["updates"]
        if entry["round"] < context.round or entry["flagged"] or not entered.isdisjoint(_keys(entry))
    ]


def _keys(entry: Entry) -> list[str]:
    """The ledger's names for an update and its copies."""
    return [ledger.key(entry["round"], name) for name in (entry["client"], *entry.get("copies", ()))]
