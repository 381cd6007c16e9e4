"""Knowing a file again, and a round by its files."""

import hashlib
from pathlib import Path
from typing import Any


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_round(number: int, broadcast: str, digests: list[str]) -> dict[str, Any]:
    """As JSON values, from the digests of a round's broadcast and of its valid checkpoints."""
    return {"round": number, "broadcast": broadcast, "files": sorted(_short(digests))}


def is_repeated(earlier: dict[str, Any], broadcast: str, digests: list[str], last: bool) -> bool:
    """Whether these files are that round's. The `last` round may also have had no valid file yet."""
    # A round that changes nothing is followed by the same broadcast, so half of the files must be the same too.
    theirs, ours = set(earlier["files"]), _short(digests)
    shared = 2 * len(theirs & ours) >= min(len(theirs), len(ours))
    return earlier["broadcast"] == broadcast and shared and (last or bool(theirs))


def _short(digests: list[str]) -> set[str]:
    return {hashlib.sha256(digest.encode()).hexdigest()[:16] for digest in digests}
