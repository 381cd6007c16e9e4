"""The object that a server calls twice a round."""

import copy
import logging
import math
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve import migrations, recipes
from fedsieve.core import audit as audit_log
from fedsieve.core import gate, preflight, storage, trees
from fedsieve.core.cohort import Cohort
from fedsieve.core.inputs import Samples
from fedsieve.core.layout import Layout, frozen_names, unwrapped
from fedsieve.core.ledger import Entry, Ledger
from fedsieve.core.pipeline import Pipeline, aggregates
from fedsieve.core.problems import Problems
from fedsieve.core.server import Server
from fedsieve.core.stage import Stage, require
from fedsieve.core.terms import Names, Terms
from fedsieve.core.verdict import ClientId, Decision, RoundResult, Verdict

log = logging.getLogger("fedsieve")
log.addHandler(logging.NullHandler())

# Rounds in a row with most uploads refused before the result carries an alarm.
ALARM_ROUNDS = 3
_OTHER_TENSORS = (
    "Other tensors train than in the last round, so the defence starts afresh and can undo no earlier update. "
    "Those that do not travel are taken to be as in the model that it was built with."
)


@dataclass(frozen=True)
class _Step:
    """What a round does to the model: the next weights, and what went in and out; or the old ones, and why."""

    weights: Tensor
    why_not: str | None = None
    undone: Mapping[str, Entry] = field(default_factory=dict)
    pulls: Mapping[ClientId, Tensor] = field(default_factory=dict)


class Defense:
    """Judges each round's updates and aggregates those that pass.

    Args:
        model: Maps a batch to logits or probabilities, or to an output that holds "logits".
            It is never changed.
        recipe: A name from `fedsieve.recipes.RECIPES`, or a list of stages.
        samples: Inputs that the server holds, as the model takes them: floats of shape (N, ...), token ids
            of shape (N, T), or a dict of tensors that are passed as keywords. A hundred suffice.
        labels: The samples' labels, for recipes that need them.
        ood: Inputs unrelated to the task, in the same form.
        seed: Fixes every random choice. Keep it from clients; None draws a secret one.
        server_lr: The share of the aggregated delta that the global model takes.
        monitor: Give the same verdicts, but return the plain mean of all valid updates.
        min_updates: With fewer valid updates than this, the round leaves the model as it was.
        audit: A file to which each round adds its verdicts, as lines of JSON.
        columns: The names of a table's columns or a series' channels, for reasons to use.
        classes: The names of the classes, likewise.
        tokenizer: Anything with `decode(ids)`, for reasons to quote words.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        recipe: str | Sequence[Stage] = "default",
        *,
        samples: Samples | None = None,
        labels: Tensor | None = None,
        ood: Samples | None = None,
        seed: int | None = None,
        server_lr: float = 1.0,
        monitor: bool = False,
        min_updates: int = 2,
        audit: str | PathLike[str] | None = None,
        columns: Names | None = None,
        classes: Names | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.stages = tuple(recipes.named(recipe) if isinstance(recipe, str) else recipe)
        require(all(isinstance(s, Stage) for s in self.stages), "recipe", recipe, "a name or a list of stages")
        self.monitor = monitor
        self.server_lr = server_lr
        self.min_updates = min_updates
        seed = secrets.randbits(128) if seed is None else int(seed)
        problems = Problems()
        for holds, *complaint in (
            (0 < server_lr < math.inf, "server_lr", server_lr, "a positive number"),
            (min_updates >= 1, "min_updates", min_updates, "at least 1"),
            (sum(map(aggregates, self.stages)) == 1, "recipe", recipe, "stages of which exactly one aggregates"),
        ):
            with problems:
                require(holds, *complaint)
        with problems:
            self._server = Server(model, samples, labels, ood, seed, server_lr, columns, classes, tokenizer)
            self._check(self._server)
        problems.raise_any()
        self._model, self._frozen = model, frozen_names(model)
        self._audit = None if audit is None else Path(audit)
        self._writer = uuid.uuid4().hex  # tells this server's lines from another's in one log
        if self._audit:
            audit_log.append(self._audit, None)
        # All that `save` stores. A call works on a copy, so one that raises changes nothing.
        self._state: dict[str, Any] = {"rounds": 0, "refusing": 0, "open": None, "layout": self.layout.contents()}
        self._state |= self._blank()

    @property
    def layout(self) -> Layout:
        """The tensors that travel in the open round, or did in the last. Before any, the whole state dict."""
        return self._server.layout

    @property
    def terms(self) -> Terms:
        """The caller's names for columns, classes and tokens."""
        return self._server.terms

    def _blank(self) -> dict[str, Any]:
        return {"ledger": Ledger().state, "stages": [{} for _ in self.stages]}

    def _check(self, server: Server) -> None:
        problems = Problems()
        for stage in self.stages:
            with problems:
                stage.check(server)
        with problems:
            preflight.check(server, {need for stage in self.stages for need in stage.needs})
        problems.raise_any()

    def _serving(self, layout: Layout, before: Mapping[str, Tensor]) -> Server:
        """The server for a round that begins with these weights, tried anew if other tensors train in it."""
        server = self._server.serving(layout, before)
        if layout.contents()["vector"] != self.layout.contents()["vector"]:
            self._check(server)
        return server

    @torch.inference_mode(False)
    def begin_round(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Open a round, in place of any unfinished one, and return the state dict to broadcast.

        `weights` may be a part of the state dict. Then only those tensors travel, and the rest stay as in the model.
        """
        layout, frozen = self._layout_of(weights)
        server = self._serving(layout, before := self._server.blueprint.without_base(layout, weights))
        # A round with other tensors that is abandoned, as after a mistake, must cost no history.
        state = (self._state["open"] or {}).get("earlier") or self._state
        opened: dict[str, Any] = {"before": before, "notes": []}
        if layout.contents()["vector"] != state["layout"]["vector"]:
            opened |= {"earlier": {**state, "open": None}, "notes": [_OTHER_TENSORS] if state["rounds"] else []}
            state = state | self._blank()
        pipeline = self._pipeline(server, state, before)
        prepared = pipeline.prepare()
        sent = layout.unflatten(prepared, server.blueprint.with_base(before))
        opened["sent"] = None if prepared is pipeline.before else layout.flatten(sent)
        opened["notes"] += [note for context in pipeline.contexts for note in context.notes]
        opened["seconds"] = dict(pipeline.stopwatch.seconds)
        stages = [context.state for context in pipeline.contexts]
        self._state = {**state, "open": opened, "layout": layout.contents(), "stages": stages}
        self._server, self._frozen = server, frozen
        return sent

    def _layout_of(self, weights: Mapping[str, Tensor]) -> tuple[Layout, list[str]]:
        """The layout of a round that begins with these weights, and the parameters that the model then freezes."""
        # Who unfreezes the model step by step ends with a whole state dict, in which the marks count again.
        same = not gate.form_fault(weights) and unwrapped(weights).keys() == self.layout.by_name.keys()
        frozen = self._frozen if same else frozen_names(self._model)
        try:
            return gate.layout_of(self.layout, weights, frozen), frozen
        except ValueError as error:
            raise ValueError(f"The global weights do not fit the model: {error}.") from None

    @torch.inference_mode(False)
    def finish_round(
        self, updates: Mapping[Any, Mapping[str, Tensor]], counts: Mapping[Any, float] | None = None
    ) -> RoundResult:
        """Judge and aggregate the round's uploads.

        Args:
            updates: Each client's trained state dict, by its id: a string or an integer. The mapping
                may load each when asked; an update whose loading raises is invalid.
            counts: Each client's number of examples. Without it, clients weigh the same.
        """
        opened = self._state["open"]
        if opened is None:
            raise RuntimeError("No round is open: call begin_round first.")
        if not isinstance(updates, Mapping) or not isinstance(counts, Mapping | None):
            raise TypeError("updates and counts must be mappings from client id, such as {'client-7': ...}.")
        layout, number = self.layout, self._state["rounds"] + 1
        pipeline = self._pipeline(self._server, self._state, opened["before"])
        pipeline.ledger.open(pipeline.before[layout.parameters])
        cohort = pipeline.validate(pipeline.before if opened["sent"] is None else opened["sent"], updates, counts)
        step = self._step(pipeline, cohort)
        weights = layout.unflatten(step.weights, self._server.blueprint.with_base(opened["before"]))
        pipeline.ledger.close(number, layout.flatten(weights)[layout.parameters], step.undone, step.pulls)
        undone = tuple((entry["round"], entry["client"]) for entry in step.undone.values())

        verdicts = pipeline.explained()
        refused = sum(verdict.decision in (Decision.REJECTED, Decision.INVALID) for verdict in verdicts.values())
        refusing = self._state["refusing"] + 1 if 2 * refused > len(verdicts) else 0
        alarm = f"Most uploads have been refused for {refusing} rounds: either most clients attack or the defence errs."
        notes = [*opened["notes"], *(note for context in pipeline.contexts for note in context.notes)]
        notes += [f"The update of client {client!r} in round {earlier} is undone." for earlier, client in undone]
        result = RoundResult(
            round=number,
            weights=weights,
            verdicts=verdicts,
            aggregated=not step.why_not,
            calibrating=any(context.calibrating for context in pipeline.contexts),
            notes=(*notes, f"The model is unchanged: {step.why_not}.") if step.why_not else tuple(notes),
            alarms=(alarm,) if refusing >= ALARM_ROUNDS else (),
            seconds={**opened["seconds"], **pipeline.stopwatch.seconds},
            undone=undone,
        )
        if self._audit:
            audit_log.append(self._audit, result, self.monitor, self._writer, self.terms)
        stages = [context.state for context in pipeline.contexts]
        self._state = {"rounds": number, "refusing": refusing, "open": None, "ledger": pipeline.ledger.state}
        self._state |= {"stages": stages, "layout": layout.contents()}
        _log(result)
        return result

    def _step(self, pipeline: Pipeline, cohort: Cohort) -> _Step:
        unjudged = cohort.part(cohort.counts)
        pipeline.condition(cohort)
        unjudged.keep(list(cohort))
        if len(cohort) < self.min_updates:
            why_not = f"the round needs {self.min_updates} valid updates and has {len(cohort)}"
            too_few = Verdict(Decision.REJECTED, f"The update was not judged: {why_not}.")
            pipeline.verdicts.update(dict.fromkeys(cohort, too_few))
            cohort.keep([])
        else:
            pipeline.judge(cohort)
            why_not = "every update was rejected"
        if self.monitor and len(unjudged):
            step = _Step(pipeline.advance(unjudged.mean()), pulls=pipeline.pulls(unjudged))
        elif len(cohort):
            weights, booked = pipeline.combine(cohort)
            step = _Step(weights, undone=pipeline.ledger.due, pulls=pipeline.pulls(cohort) if booked else {})
        else:
            return _Step(pipeline.before, why_not)
        if not step.weights.abs().max() <= gate.LARGEST_VALUE:
            return _Step(pipeline.before, "the aggregate was out of range")
        step.weights[self.layout.variances].clamp_(min=0)
        return step

    def _pipeline(self, server: Server, state: Mapping[str, Any], before: Mapping[str, Tensor]) -> Pipeline:
        states, ledger = trees.copied(state["stages"]), Ledger(trees.copied(state["ledger"]))
        flat = server.layout.flatten(before)
        return Pipeline(server, self.stages, states, ledger, state["rounds"] + 1, flat, self.monitor)

    def _identity(self) -> dict[str, Any]:
        return {"model": self.layout.signature(), "recipe": [type(stage).__name__ for stage in self.stages]}

    def state_dict(self) -> dict[str, Any]:
        """All state, an open round and the secret seed included, as nested tensors and JSON values. Read only."""
        return {**self._identity(), "seed": self._server.seed, "state": self._state}

    @torch.inference_mode(False)
    def load_state_dict(self, stored: Mapping[str, Any], source: object = "The state") -> None:
        """Continue from the `state_dict` of a defence with the same model and recipe. Errors name `source`."""
        identity = self._identity()
        if "recipe" not in stored:
            raise ValueError(f"{source} is not a defence's state.")
        stored = migrations.upgraded(stored, identity["recipe"])
        if stored["recipe"] != identity["recipe"]:
            raise ValueError(f"{source} is from another recipe: {stored['recipe']}, not {identity['recipe']}.")
        for name in sorted(stored["model"].keys() | identity["model"].keys()):
            theirs, ours = stored["model"].get(name, "absent"), identity["model"].get(name, "absent")
            if theirs != ours:
                raise ValueError(f"{source} is from another model: {name!r} is {theirs} there and {ours} here.")
        state = migrations.with_layout(stored, self.layout.part(identity["model"], self._frozen))
        layout = self.layout.part(state["layout"]["keys"], state["layout"]["frozen"])
        server = copy.copy(self._serving(layout, state["open"]["before"] if state["open"] else {}))
        server.seed = stored["seed"]
        self._server, self._state = server, migrations.with_todays_bank(state, identity["recipe"], server)

    def save(self, path: str | PathLike[str]) -> None:
        """Write all state, an open round included, to one file. It holds the secret seed."""
        storage.save_tree(Path(path), self.state_dict())

    @torch.inference_mode(False)
    def load(self, path: str | PathLike[str]) -> None:
        """Continue from a file that `save` wrote for the same model and recipe."""
        self.load_state_dict(storage.load_tree(Path(path), self.layout.device), path)


def _log(result: RoundResult) -> None:
    for client, verdict in result.verdicts.items():
        if verdict.decision != Decision.ACCEPTED:
            log.info("Round %d, client %r %s: %s", result.round, client, verdict.decision, verdict.reason)
    for alarm in result.alarms:
        log.warning("Round %d: %s", result.round, alarm)
