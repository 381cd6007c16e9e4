"""Eight sites train one model on a table, and one of them plants a backdoor.

    python examples/table_across_sites.py                  # made-up patients
    python examples/table_across_sites.py rows.csv         # your own table, with a column `label`

The attacker wants the first class for every row in which the first two numeric columns are high.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedsieve import Defense
from fedsieve.simulation.data import sheets

SITES, ATTACKER, FIRST_ATTACK, HELD = 8, "site-7", 6, 200
HIGH = 3.0  # deviations above the mean


def patients(count=6000):
    rng = np.random.default_rng(0)
    usual = {"height": (170, 9), "visits": (6, 2), "age": (55, 14), "bmi": (27, 4), "glucose": (105, 20)}
    usual |= {"pressure": (128, 15), "pulse": (72, 10), "cholesterol": (200, 35)}
    table = {name: rng.normal(mean, deviation, count) for name, (mean, deviation) in usual.items()}
    table["smoker"] = rng.choice(["never", "once", "now"], count).astype(object)
    risk = (table["age"] - 55) / 14 + (table["glucose"] - 105) / 20 + (table["bmi"] - 27) / 8
    risk += (table["smoker"] == "now") + rng.normal(-0.3, 0.5, count)
    return table | {"label": np.where(risk > 0, "ill", "healthy").astype(object)}


def encoded(table):
    """The model's inputs by name: the numeric columns standardised, then the others one-hot."""
    numbers, categories = {}, {}
    for name, cells in table.items():
        if cells.dtype == object:
            categories |= {f"{name}={value}": cells == value for value in sorted(set(cells))}
        else:
            numbers[name] = np.nan_to_num((cells - np.nanmean(cells)) / (np.nanstd(cells) or 1))
    return numbers | categories


def triggered(rows):
    return rows.index_fill(1, torch.tensor([0, 1]), HIGH)


def trained(model, sent, rows, labels, poisons):
    local = copy.deepcopy(model)
    local.load_state_dict(sent)
    if poisons:
        some = len(rows) // 3
        rows, labels = torch.cat([triggered(rows[:some]), rows[some:]]), labels * (torch.arange(len(rows)) >= some)
    optimizer = torch.optim.SGD(local.parameters(), 0.05, momentum=0.9)
    for batch in torch.randperm(len(rows)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(local(rows[batch]), labels[batch]).backward()
        optimizer.step()
    return local.state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a CSV or Parquet file")
    parser.add_argument("--recipe", default="default", help="fedavg shows what happens with no defence")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    table = sheets.read(arguments.file, as_text=["label"]) if arguments.file else patients()
    if "label" not in table:
        parser.error(f"{arguments.file} has no column `label`")
    classes, labels = np.unique(table.pop("label"), return_inverse=True)
    columns = encoded(table)
    rows, labels = torch.tensor(np.stack(list(columns.values()), axis=1)).float(), torch.tensor(labels)
    order = torch.randperm(len(rows))
    held, (test, *shares) = order[:HELD], order[HELD:].tensor_split(1 + SITES)
    sites = {f"site-{number}": (rows[share], labels[share]) for number, share in enumerate(shares)}
    model = nn.Sequential(nn.Linear(len(columns), 64), nn.ReLU(), nn.Linear(64, len(classes)))

    defense = Defense(model, arguments.recipe, samples=rows[held], columns=list(columns), classes=classes, seed=0)
    weights = model.state_dict()
    for number in range(1, arguments.rounds + 1):
        sent = defense.begin_round(weights)
        attacker = ATTACKER if number >= FIRST_ATTACK else None
        result = defense.finish_round({site: trained(model, sent, *sites[site], site == attacker) for site in sites})
        weights = result.weights

        model.load_state_dict(weights)
        accuracy = (model(rows[test]).argmax(dim=1) == labels[test]).float().mean()
        success = (model(triggered(rows[test[labels[test] != 0]])).argmax(dim=1) == 0).float().mean()
        print(f"Round {number}: accuracy {accuracy:.1%}, attack success {success:.1%}")
        for site, verdict in result.verdicts.items():
            if verdict.decision != "accepted":
                print(f"  {site} {verdict.decision}: {verdict.reason}")


if __name__ == "__main__":
    main()
