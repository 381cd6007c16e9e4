"""A Flower strategy that puts a `Defense` between the nodes and another strategy."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvgM, Result, Strategy
from torch import Tensor

from fedsieve import checkpoints
from fedsieve.core import gate, storage
from fedsieve.core.verdict import Decision, RoundResult
from fedsieve.defense import Defense
from fedsieve.flower import inner
from fedsieve.flower.replies import Replies

log = logging.getLogger("fedsieve")
Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class DefendedStrategy(Strategy):
    """The inner strategy samples nodes and builds messages. The defence judges and aggregates the replies.

    The inner strategy then gets that aggregate as the round's one reply, so a server optimiser steps
    towards it. Only parameters take that step; running statistics are the defence's.

    Args:
        checkpoint: A file that is written after each round. If it exists, `start` resumes from it.

    Attributes:
        result: The latest round's verdicts.
    """

    def __init__(self, strategy: Strategy, defense: Defense, *, checkpoint: str | PathLike[str] | None = None) -> None:
        self.strategy = inner.checked(strategy, defense)
        self.defense = defense
        self.result: RoundResult | None = None
        self._checkpoint = None if checkpoint is None else Path(checkpoint)
        self._caps = any(stage.caps_counts for stage in defense.stages)
        self._done = 0
        self._asked: list[Message] = []

    @property
    def _limits(self) -> checkpoints.Limits:
        """They follow what travels in this round."""
        return checkpoints.Limits(self.defense.layout.values, len(self.defense.layout.by_name))

    def summary(self) -> None:
        self.strategy.summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
    ) -> Result:
        """Flower's loop, for those of `num_rounds` that the checkpoint has not seen. Rounds keep their numbers."""
        arrays, self._done = self._resumed() or (initial_arrays, 0)
        evaluate: Evaluate | None = evaluate_fn and (lambda number, now: evaluate_fn(self._done + number, now))
        left = max(0, num_rounds - self._done)
        result = super().start(grid, arrays, left, timeout, train_config, evaluate_config, evaluate)
        result.arrays = result.arrays or arrays
        for name in ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp"):
            setattr(result, name, {self._done + number: found for number, found in getattr(result, name).items()})
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sent = ArrayRecord(self.defense.begin_round(_tensors(arrays)))
        if isinstance(self.strategy, FedAvgM):
            self.strategy.current_arrays = sent  # it remembers its own output, which is not quite what went on
        self._asked = list(self.strategy.configure_train(self._done + server_round, sent, config, grid))
        return self._asked

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        number, key = self._done + server_round, self.strategy.weighted_by_key
        updates = Replies(replies, key, self._limits)
        self.result = result = self.defense.finish_round(updates, updates.counts())

        kept = [n for n, v in result.verdicts.items() if v.decision in (Decision.ACCEPTED, Decision.REPAIRED)]
        metrics = self._averaged(self.strategy.train_metrics_aggr_fn, updates.tidy_metrics(kept, self._caps).values())
        weights = self._stepped(number, result.weights, metrics) if result.aggregated else result.weights
        tally = Counter(verdict.decision for verdict in result.verdicts.values())
        for decision in Decision:
            metrics[f"fedsieve-{decision}"] = tally[decision]
        metrics["fedsieve-absent"] = len({message.metadata.dst_node_id for message in self._asked} - set(updates))
        metrics["fedsieve-calibrating"], metrics["fedsieve-alarms"] = int(result.calibrating), len(result.alarms)
        if self._checkpoint:
            own = {"strategy": type(self.strategy).__name__, "moments": inner.moments(self.strategy)}
            stored = {**self.defense.state_dict(), "flower": {**own, "round": number, "weights": weights}}
            storage.save_tree(self._checkpoint, stored)
        return ArrayRecord(weights), metrics

    def _stepped(self, number: int, aggregate: dict[str, Tensor], metrics: MetricRecord) -> dict[str, Tensor]:
        """The inner strategy's answer to one reply that holds the aggregate."""
        own = MetricRecord({**metrics, self.strategy.weighted_by_key: 1})
        content = RecordDict({self.strategy.arrayrecord_key: ArrayRecord(aggregate), "metrics": own})
        # The nodes' metrics are averaged already, and the app's function may not expect its own output.
        average, self.strategy.train_metrics_aggr_fn = self.strategy.train_metrics_aggr_fn, lambda *_: metrics
        try:
            arrays, _ = self.strategy.aggregate_train(number, [Message(content, reply_to=self._asked[0])])
        finally:
            self.strategy.train_metrics_aggr_fn = average
        layout = self.defense.layout
        stepped = _tensors(arrays) if arrays else aggregate
        weights = layout.flatten(aggregate)
        weights[layout.parameters] = layout.flatten(stepped)[layout.parameters]
        if not weights.abs().max() <= gate.LARGEST_VALUE:
            log.warning("Round %d: the server optimiser's step was out of range, and is left out.", number)
            return aggregate
        return layout.unflatten(weights, aggregate)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(self._done + server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        messages = list(replies)
        reports = Replies(messages, self.strategy.weighted_by_key, self._limits)
        tidy = reports.tidy_metrics(reports, self._caps)
        fit = [message for message in messages if message.metadata.src_node_id in tidy]
        for message in fit:
            message.content = tidy[message.metadata.src_node_id]
        try:
            return self.strategy.aggregate_evaluate(self._done + server_round, fit)
        except (KeyError, TypeError, ValueError) as error:
            log.warning("The nodes' evaluation metrics could not be averaged: %r", error)
            return None

    def _averaged(
        self, average: Callable[[list[RecordDict], str], MetricRecord], reports: Iterable[RecordDict]
    ) -> MetricRecord:
        try:
            return average(found, self.strategy.weighted_by_key) if (found := list(reports)) else MetricRecord()
        except (KeyError, TypeError, ValueError) as error:  # the app's function met names that most nodes left out
            log.warning("The nodes' training metrics could not be averaged: %r", error)
            return MetricRecord()

    def _resumed(self) -> tuple[ArrayRecord, int] | None:
        if not (self._checkpoint and self._checkpoint.exists()):
            return None
        stored = storage.load_tree(self._checkpoint, self.defense.layout.device)
        own, name = stored.get("flower", {}), type(self.strategy).__name__
        if own.get("strategy") != name:
            raise ValueError(f"{self._checkpoint} is not a checkpoint of {name}, but of {own.get('strategy', 'none')}.")
        self.defense.load_state_dict(stored, self._checkpoint)
        inner.restore_moments(self.strategy, own["moments"])
        return ArrayRecord(own["weights"]), own["round"]


def _tensors(arrays: ArrayRecord) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
