"""The README's library example runs as it is printed."""

import re
from pathlib import Path

from helpers import cohort, images, tiny_model

README = Path(__file__).parents[1] / "README.md"


def test_the_library_example(capsys):
    example = re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[1]
    model = tiny_model()
    names = {"model": model, "images": images(), "train_clients": lambda sent: cohort(sent, count=8)}
    exec(example, names)
    assert names["result"].aggregated
    assert names["result"].verdicts["client-7"].reason in capsys.readouterr().out
