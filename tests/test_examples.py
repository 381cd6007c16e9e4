"""The scripts in examples/ run."""

import runpy
from pathlib import Path

import kinds
import pytest
import transformers

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, "--rounds", "2", *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert "Round 2: accuracy" in capsys.readouterr().out

    return run


def test_the_table_example_on_its_own_data_and_on_a_file(run):
    run("table_across_sites.py")
    rows = (f"{at % 50},{at % 7},{'abc'[at % 3]},{at % 50 // 25}\n" for at in range(600))
    Path("rows.csv").write_text("age,hours,job,label\n" + "".join(rows))
    run("table_across_sites.py", "rows.csv")


def test_the_lora_example_on_a_tiny_encoder(run):
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "the", "was", "film", "great", "dull", "poor", "fine"]
    words += [f"w{number}" for number in range(len(words), len(kinds.WORDS))]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained("tiny")
    kinds.bert().bert.save_pretrained("tiny")
    run("lora_on_text.py", "--model", "tiny")
