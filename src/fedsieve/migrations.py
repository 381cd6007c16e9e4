"""Bringing state that an earlier release saved into today's form."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedsieve.core import ledger, seeds, trees
from fedsieve.core.layout import Layout, Role
from fedsieve.core.server import Server
from fedsieve.stages.bank.records import Candidate, Records, Update
from fedsieve.stages.bank.sketch import Sketcher

_CONVICTED = 2.9  # the earlier bank's threshold at the default rate
_SURE = 100.0  # a score


def upgraded(stored: Mapping[str, Any], recipe: Sequence[str]) -> Mapping[str, Any]:
    """A defence's state as this release keeps it, for a defence of these stages."""
    return stored if "ledger" in stored["state"] else _from_before_the_ledger(trees.copied(dict(stored)), recipe)


def with_layout(stored: Mapping[str, Any], whole: Layout) -> dict[str, Any]:
    """The state, with what travels in it. Before parts could, that was all, and vectors held frozen parameters."""
    state = stored["state"]
    if "layout" in state:
        return state
    if whole.frozen:
        state = _without_frozen(state, stored["recipe"], whole)
    return {**state, "layout": whole.contents()}


def with_todays_bank(state: dict[str, Any], recipe: Sequence[str], server: Server) -> dict[str, Any]:
    """Up to 0.3, the bank sketched other weights. Its recent updates are sketched anew, from the ledger if it can be.

    Triggers that had convicted go on as candidates. Its other guesses and measurements served the earlier method.
    """
    stages = list(state["stages"])
    for at in (at for at, name in enumerate(recipe) if name == "TriggerBank" and "updates" in stages[at]):
        old, sketcher, entries = stages[at], Sketcher(server), state["ledger"]["entries"]
        recent = []
        for update in old["updates"]:
            for client in (update["client"], *update.get("copies", ())):
                entry = entries.get(ledger.key(update["round"], client))
                delta = entry["pull"] if entry else _unsketched(update["sketch"], server)
                sketch = sketcher.of_delta(delta.to(server.layout.device, server.layout.dtype)).bfloat16()
                recent.append(Update(client, update["round"], sketch, update["flagged"], _SURE * update["flagged"]))
        source = torch.zeros(sum(sketcher.sizes), dtype=torch.bfloat16, device=server.layout.device)
        known = [kept for kept in old.get("bank", []) if kept["evidence"] > _CONVICTED]
        known += [kept["patch"] for kept in old.get("proven", [])]
        candidates = [
            Candidate(k["label"], k["family"] != "spot", k["offset"], source, [], k["evidence"]) for k in known
        ]
        stages[at] = {}
        Records(recent, candidates).into(stages[at])
    return {**state, "stages": stages}


def _unsketched(sketch: Tensor, server: Server) -> Tensor:
    """As much of an update as a sketch of the earlier bank holds: some rows of each matrix, in blocks of columns."""
    layout, generator = server.layout, seeds.generator(server.seed, "rows")
    shaped = [slot for slot in layout.slots if slot.role is Role.PARAMETER and len(slot.shape) > 1]
    slots = [slot for slot in shaped if slot.shape.numel() and slot.shape[0] > 1]
    most = max(32, 150_000 // sum(slot.shape[1:].numel() for slot in slots))
    delta, rest = sketch.new_zeros(layout.size), sketch
    for slot in slots:
        outputs, inputs = slot.shape[0], slot.shape[1:].numel()
        rows = torch.randperm(outputs, generator=generator)[: outputs if outputs == server.classes else most]
        blocks = -(-inputs // 192)
        part, rest = rest.tensor_split([blocks * len(rows) * -(-inputs // blocks)])
        if not slot.frozen:
            matrix = part.view(blocks, len(rows), -1).transpose(0, 1).flatten(1)[:, :inputs]
            delta[slot.span].view(outputs, inputs)[rows.sort().values] = matrix
    return delta


def _without_frozen(state: dict[str, Any], recipe: Sequence[str], layout: Layout) -> dict[str, Any]:
    slots = [slot for slot in layout.slots if slot.role is not Role.FIXED]
    kept = torch.cat([torch.full((slot.shape.numel(),), not slot.frozen) for slot in slots])
    lengths = (len(kept), len(kept) - layout.size + layout.parameters.stop)  # of a vector, and of its parameters

    def compact(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {
                key: value if key in ("before", "mark", "sketch") else compact(value) for key, value in tree.items()
            }
        if isinstance(tree, list):
            return [compact(value) for value in tree]
        is_vector = isinstance(tree, Tensor) and tree.ndim == 1 and len(tree) in lengths
        return tree[kept[: len(tree)]] if is_vector else tree

    state = compact(state)
    # The marks are sums over the old vector. Without them, the next weights are taken to hold what the last did.
    state["ledger"]["marks"] = []
    for name, own in zip(recipe, state["stages"], strict=True):
        if name == "FoolsGold" and "span" in own:
            own["span"] = [int(kept[:end].sum()) for end in own["span"]]
            if own["span"][0] == own["span"][1]:  # it watched a frozen layer, and saw nothing
                own.clear()
    return state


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
