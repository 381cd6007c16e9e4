"""The limit on the example counts that clients claim."""

import statistics
from collections.abc import Mapping

from fedsieve.core.verdict import ClientId

_MOST_MEDIANS = 2


def capped(counts: Mapping[ClientId, float]) -> dict[ClientId, float]:
    """No count above twice the median.

    >>> capped({"a": 10, "b": 30, "c": 1e12})
    {'a': 10, 'b': 30, 'c': 60}
    """
    cap = _MOST_MEDIANS * statistics.median_low(counts.values() or [0])
    return {client: min(count, cap) for client, count in counts.items()}
