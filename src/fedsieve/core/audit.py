"""The audit log: a line of JSON for each verdict, and one for each round. docs/server.md has the format."""

import codecs
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedsieve.core import evidence
from fedsieve.core.terms import Terms
from fedsieve.core.verdict import RoundResult

FORMAT = 1
_NUMBERS = Terms()


def lines(
    result: RoundResult, monitor: bool = False, writer: str | None = None, terms: Terms = _NUMBERS
) -> Iterator[dict[str, Any]]:
    """The verdicts, then the line that closes the round. Ids become strings, which JSON keeps exact."""
    head = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="seconds"), "round": result.round}
    for client, verdict in result.verdicts.items():
        yield {**head, "client": str(client), **verdict.as_json(), **evidence.as_json(verdict, terms)}
    summary = {name: getattr(result, name) for name in ("aggregated", "calibrating", "notes", "alarms")}
    summary["undone"] = [[number, str(client)] for number, client in result.undone]
    if writer:
        summary["writer"] = writer
    yield {**head, "verdicts": len(result.verdicts), "monitor": monitor, **summary, "seconds": dict(result.seconds)}


def append(
    path: Path, result: RoundResult | None, monitor: bool = False, writer: str | None = None, terms: Terms = _NUMBERS
) -> None:
    """Add a round to a log that only its owner can read. With None, only see that the log can be written.

    `writer` tells this server's rounds from those of others on the same log.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(line) + "\n" for line in lines(result, monitor, writer, terms)) if result else ""
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.seek(0)
        if file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()[:2] not in (b"", b"{", b'{"'):
            raise ValueError(f"{path} is not a fedsieve audit log, so nothing is added to it.")
        if text and file.tell():
            file.seek(-1, os.SEEK_END)
            text = text if file.read(1) == b"\n" else "\n" + text  # a kill may have cut the last line short
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[dict[str, Any]]:
    """Each whole round with its verdicts under "updates", in the order written.

    A round that was played again straight after a restart counts once. The rounds of several servers all count.
    """
    rounds: list[dict[str, Any]] = []
    updates = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for text in file:
            try:
                line = json.loads(text)
            except json.JSONDecodeError:
                continue  # cut short by a kill; its round has no closing line either
            if not isinstance(line, dict) or "format" not in line:
                raise ValueError(f"{path} is not a fedsieve audit log.")
            if line["format"] != FORMAT:
                raise ValueError(f"{path} has format {line['format']!r}; this fedsieve reads {FORMAT}. Upgrade it.")
            if "client" in line:
                updates.append(line)
                continue
            rounds.append(line | {"updates": updates[len(updates) - int(line["verdicts"]) :]})
            updates = []
    if not rounds:
        raise ValueError(f"{path} holds no finished round of a fedsieve audit log.")
    replayed = _replayed(rounds)
    return [record for at, record in enumerate(rounds) if at not in replayed]


def _replayed(rounds: list[dict[str, Any]]) -> set[int]:
    """The positions of the rounds that the same server played again.

    A new writer that begins with another's latest round has taken over from it, unless that other goes on.
    """
    replayed: set[int] = set()
    latest: dict[object, int] = {}  # each writer's position, the most recent last
    for at, record in enumerate(rounds):
        number, writer = record["round"], record.get("writer")
        if writer is None:  # then a round continues the most recent run of numbers that it can
            runs = (w for w in reversed(latest) if isinstance(w, int) and rounds[latest[w]]["round"] == number - 1)
            writer = next(runs, at)
        if writer in latest:
            before = latest.pop(writer)
            (replayed.add if rounds[before]["round"] == number else replayed.discard)(before)
        else:
            near = [p for p in latest.values() if p not in replayed and number - rounds[p]["round"] in (0, 1)]
            replayed.update(p for p in near[-1:] if _may_repeat(record, rounds[p]))
        latest[writer] = at
    return replayed


def _may_repeat(record: dict[str, Any], earlier: dict[str, Any]) -> bool:
    # Every server begins with round 1, so there the number alone says nothing.
    clients, earlier_clients = ({update["client"] for update in r["updates"]} for r in (record, earlier))
    return record["round"] == earlier["round"] and (record["round"] > 1 or clients == earlier_clients)
