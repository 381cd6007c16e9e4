"""Tables and texts as spreadsheets save them."""

import gzip
import re
from pathlib import Path

import pyarrow
import pytest
import torch
from helpers import scenario_of
from modalities import patients, reviews, write_csv
from pyarrow import parquet

from fedsieve.simulation.data import sources
from fedsieve.simulation.data.words import Words


def loaded(source, **data):
    return sources.of(scenario_of({"data": {"source": source, **data}}), torch.device("cpu"))


def content(data):
    parts = [(part.values.tolist(), part.labels.tolist()) for part in (data.train, data.test)]
    return parts, data.kind, data.classes, data.names().get("columns")


def lines_of(rows, delimiter=","):
    return [delimiter.join(map(str, row)) for row in rows]


def joined(lines, end="\n"):
    return (end.join(lines) + end).encode()


SAVED = {
    "decimal commas": lambda rows: joined(line.replace(".", ",") for line in lines_of(rows, ";")),
    "tabs": lambda rows: joined(lines_of(rows, "\t")),
    "spaces": lambda rows: joined(lines_of(rows, " , ")),
    "byte-order mark": lambda rows: b"\xef\xbb\xbf" + joined(lines_of(rows), "\r\n"),
    "empty rows": lambda rows: joined(["", *lines_of(rows[:5]), ",,,,", "", *lines_of(rows[5:]), ",,,,"]),
    "empty columns": lambda rows: joined(f",{line},," for line in lines_of(rows)),
    "title": lambda rows: joined(["Export of May,,,,", "", *lines_of(rows)]),
}


@pytest.mark.parametrize("rows", [patients(40), reviews(40)], ids=["table", "text"])
@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_file_reads_as_the_clean_one(rows, form):
    Path("saved.csv").write_bytes(SAVED[form](rows))
    assert content(loaded("saved.csv")) == content(loaded(write_csv("clean.csv", rows)))


@pytest.mark.parametrize("rows", [patients(40), reviews(40)], ids=["table", "text"])
def test_parquet_and_packed_files_read_as_csv(rows):
    clean = content(loaded(write_csv("clean.csv", rows)))
    parquet.write_table(pyarrow.table({name: cells for name, *cells in zip(*rows, strict=True)}), "rows.parquet")
    Path("rows.csv.gz").write_bytes(gzip.compress(Path("clean.csv").read_bytes()))
    assert content(loaded("rows.parquet")) == content(loaded("rows.csv.gz")) == clean


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"30,12 mg,east,site 1,ill", "'12 mg' on line 42"),
        (b'30,"1,234",east,site 1,ill', "'1,234' on line 42"),
        (b"30,1,5,east,site 1,ill", "line 42 has 6 cells"),
        (b"age,dose,ward,site,label", "line 42 repeats the header"),
        (b'30,1.5,"east,site 1,ill', "check its quotes"),
        (b"30,1.5,s\xfcd,site 1,ill", "save it as 'CSV UTF-8'"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(line, words):
    Path("odd.csv").write_bytes(joined(lines_of(patients(40))) + line)
    with pytest.raises(ValueError, match=re.escape(words)):
        loaded("odd.csv")


def test_empty_cells_are_filled_and_rows_with_no_label_skipped():
    rows = patients(40)
    rows[1][:3], rows[2][4] = ["", "NA", ""], ""
    with pytest.warns(UserWarning, match="Skipped 1 of 40 rows|3 empty cells") as notes:
        data = loaded(write_csv("gaps.csv", rows), ignore=["site"])
    assert (len(notes), len(data.train) + len(data.test)) == (2, 39)
    assert not data.train.values[0].any()


@pytest.mark.parametrize(("at", "typed"), [(2, "East"), (4, "ill."), (4, "ｉｌｌ")])
def test_two_spellings_of_a_value_are_pointed_out(at, typed):
    rows = patients(40)
    rows[1][at] = typed
    with pytest.warns(UserWarning, match=f"{typed!r}.* in column {rows[0][at]!r} count as two values"):
        loaded(write_csv("typed.csv", rows))


def test_both_apostrophes_give_the_same_words():
    words = Words(["know’t"], 4)
    assert words.encode("know't") == words.encode("know’t") == [2]


def test_a_test_file_is_encoded_as_the_training_rows_are():
    rows = patients(40)
    data = loaded(write_csv("train.csv", rows), test=write_csv("test.csv", [row[::-1] for row in rows[:6]]))
    assert torch.equal(data.test.values, data.train.values[:5])
    with pytest.raises(ValueError, match="the test file has no column 'age'"):
        loaded("train.csv", test=write_csv("test.csv", [row[1:] for row in rows]))


def test_numbers_can_be_categories():
    columns = loaded(write_csv("rows.csv", patients(40)), categorical=["Age"]).names()["columns"]
    assert "age" not in columns
    assert f"age={patients(40)[1][0]}" in columns
