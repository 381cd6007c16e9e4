"""Reading nodes' replies, any of which may be malformed."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict
from torch import Tensor

from fedsieve import checkpoints
from fedsieve.core import counts as claims
from fedsieve.core import gate
from fedsieve.core.verdict import ClientId

_MOST_METRICS = 10_000


class Replies(Mapping[ClientId, Mapping[str, Tensor]]):
    """Each node's update, decoded when it is asked for. Asking for a malformed one raises, which makes it invalid."""

    def __init__(self, messages: Iterable[Message], count_key: str, limits: checkpoints.Limits) -> None:
        self._count_key = count_key
        self._limits = limits
        self._messages: dict[ClientId, list[Message]] = {}
        for message in messages:
            self._messages.setdefault(message.metadata.src_node_id, []).append(message)

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self._messages)

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, node: ClientId) -> Mapping[str, Tensor]:
        message, *repeats = self._messages[node]
        if repeats:
            raise ValueError(f"the node sent {1 + len(repeats)} replies")
        if message.has_error():
            raise ValueError(f"the node replied with error {message.error.code}: {message.error.reason}")
        if len(records := list(message.content.array_records.values())) != 1:
            raise ValueError(f"the reply has {len(records)} array records, not one")
        self._limits.check(sum(len(array.data) for array in records[0].values()), "the reply has")
        # An array's shape and dtype are only claims; its bytes are what counts.
        return {name: checkpoints.read_npy(array.data) for name, array in records[0].items()}

    def metrics(self, node: ClientId) -> dict[str, Any]:
        """What a node reported, if it sent one reply with one record of metrics that holds a count."""
        message, *repeats = self._messages[node]
        records = [] if repeats or message.has_error() else message.content.metric_records.values()
        counted = [record for record in records if self._count_key in record]
        return dict(counted[0]) if len(counted) == 1 else {}

    def counts(self) -> dict[ClientId, Any]:
        return {node: self.metrics(node).get(self._count_key) for node in self}

    def tidy_metrics(self, nodes: Iterable[ClientId], cap: bool) -> dict[ClientId, RecordDict]:
        """The nodes' metrics, fit to average: finite, with a real count, and with the names that most reported."""
        reports = {node: self.metrics(node) for node in sorted(nodes)}
        reports = {n: r for n, r in reports.items() if not gate.count_fault(r.get(self._count_key)) and _finite(r)}
        if cap:
            counts = claims.capped({node: report[self._count_key] for node, report in reports.items()})
            reports = {node: report | {self._count_key: counts[node]} for node, report in reports.items()}
        forms = Counter(map(_form, reports.values()))
        usual = max(forms, key=lambda form: (forms[form], -len(form)), default=None)
        return {n: RecordDict({"metrics": MetricRecord(r)}) for n, r in reports.items() if _form(r) == usual}


def _numbers(value: Any) -> Sequence[float]:
    return value if isinstance(value, list) else [value]


def _finite(report: dict[str, Any]) -> bool:
    numbers = [number for value in report.values() for number in _numbers(value)[: _MOST_METRICS + 1]]
    return len(numbers) <= _MOST_METRICS and all(abs(n) < 1e100 and math.isfinite(n) for n in numbers)


def _form(report: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted((name, len(value) if isinstance(value, list) else -1) for name, value in report.items()))
