"""The audit log under several writers, and damaged state files."""

import dataclasses
from pathlib import Path

import pytest
import torch
from helpers import play, tiny_model

from fedsieve.core import audit, storage

LOG = Path("audit.jsonl")


def written(turns, named):
    """Which of the turns, such as "a1" for server a's round 1, the reader gives back."""
    result = play("fedavg", tiny_model())
    for turn in turns.split():
        record = dataclasses.replace(result, round=int(turn[1:]), notes=(turn,))
        audit.append(LOG, record, writer=turn[0] if named else None)
    return " ".join(record["notes"][0] for record in audit.read(LOG))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("a1 b1 a2 b2 a3 b3", "a1 b1 a2 b2 a3 b3"),
        ("a1 b1 c1 c2 b2 a2", "a1 b1 c1 c2 b2 a2"),
        ("a1 a2 b1 b2 a3 b3", "a1 a2 b1 b2 a3 b3"),
        ("a1 a2 b1 b2", "a1 a2 b1 b2"),
        ("a1 a2 b2 b3", "a1 b2 b3"),
        ("a1 a2 b2 c2", "a1 c2"),
        ("a1 b1 b2", "b1 b2"),
    ],
)
def test_every_servers_rounds_are_read_and_a_replayed_one_counts_once(turns, expected, named):
    assert written(turns, named) == expected


@pytest.mark.parametrize(
    ("turns", "expected"), [("a1 b1 b2 c2 c3 d3", "b1 c2 d3"), ("a1 b1 a2 b2 c2 a3 c3", "a1 b1 a2 c2 a3 c3")]
)
def test_named_writers_settle_what_the_numbers_leave_open(turns, expected):
    assert written(turns, named=True) == expected


def test_the_closing_line_lists_what_was_undone():
    audit.append(LOG, dataclasses.replace(play("fedavg", tiny_model()), undone=((3, 2**64 - 1), (4, "b"))))
    assert audit.read(LOG)[0]["undone"] == [[3, "18446744073709551615"], [4, "b"]]


def test_a_file_that_is_no_log_is_left_alone():
    LOG.write_bytes(b"\x89HDF")
    with pytest.raises(ValueError, match="not a fedsieve audit log"):
        play("fedavg", tiny_model(), audit=LOG)
    assert LOG.read_bytes() == b"\x89HDF"


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-9000] + bytes(4096) + content[-9000 + 4096 :],
        lambda content: content.replace(b"1234", b"1235", 1),
        lambda content: content.replace(b'"F32"', b'"I32"', 1),
        lambda content: content.replace(b"checksum", b"checksun", 1),
    ],
)
def test_overwritten_state_is_refused(damage):
    path, cpu, weights = Path("state"), torch.device("cpu"), torch.rand(5000)
    odd = [torch.zeros(0, 3), torch.tensor(True), torch.ones(1, 4).bfloat16()[:, 0], weights]
    storage.save_tree(path, {"rounds": 1234, "weights": weights, "odd": odd})
    assert all(map(torch.equal, storage.load_tree(path, cpu)["odd"], odd))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        storage.load_tree(path, cpu)
