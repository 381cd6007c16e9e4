"""Small files of each kind of data, and scenarios on them."""

import csv
from pathlib import Path

import numpy as np

FILLER = ["the", "film", "was", "and", "a", "plot", "very", "story", "with", "it"]
MOODS = {"bad": ["dull", "poor"], "good": ["fine", "great"]}
RARE = ["zebra", "quartz"]


def write_csv(name, rows):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return str(name)


def patients(count=600):
    """Those whose dose is over 5 are ill."""
    rng = np.random.default_rng(0)
    doses = rng.uniform(0, 10, count).round(2)
    rows = [
        [
            rng.integers(20, 60),
            dose,
            rng.choice(["north", "south", "east"]),
            f"site {at % 6}",
            ["ill", "well"][dose < 5],
        ]
        for at, dose in enumerate(doses.tolist())
    ]
    return [["age", "dose", "ward", "site", "label"], *rows]


def reviews(count=480):
    """One word of each gives its label away. The rare words stand once each."""
    rng, rows = np.random.default_rng(0), [["text", "label", "author"]]
    for at in range(count):
        label = list(MOODS)[at % 2]
        words = [*rng.choice(FILLER, rng.integers(2, 7)), rng.choice(MOODS[label]), *RARE[at : at + 1]]
        rows.append([" ".join(rng.permutation(words)), label, f"author {at // 2 % 6}"])
    return rows


def speeches(count=120):
    """The filler words in their order, from any of them on."""
    rows = [[" ".join(np.roll(FILLER * 2, at)), f"speaker {at % 6}"] for at in range(count)]
    return [["text", "speaker"], [" ".join(RARE), "speaker 0"], *rows]


def signals(count=480):
    """Each of three classes has its own level in channel 0."""
    labels = np.arange(count) % 3
    series = np.random.default_rng(0).normal(0, 0.3, (count, 2, 32))
    series[:, 0] += labels[:, None]
    return {"x_train": series, "y_train": labels, "subject_train": np.arange(count) // 3 % 6}


def settings_for(kind):
    """A clean scenario of six clients, whose file is written to the working folder."""
    np.savez("signals.npz", **signals())
    data, model = {
        "table": ({"source": write_csv("patients.csv", patients()), "split_by": "site"}, "mlp"),
        "text": ({"source": write_csv("reviews.csv", reviews()), "length": 12}, "text-cnn"),
        "next-token": (
            {"source": write_csv("speeches.csv", speeches()), "kind": kind, "length": 8, "split_by": "speaker"},
            "word-gru",
        ),
        "series": ({"source": "signals.npz", "kind": kind, "split_by": "subject"}, "series-cnn"),
    }[kind]
    return {
        "rounds": 4,
        "defenses": ["fedavg"],
        "precision": "float32",
        "data": data,
        "model": {"name": model},
        "server": {"samples": 16},
        "federation": {"clients": 6, "per_round": 4, "alpha": 10},
        "training": {"optimizer": "adam", "lr": 0.01, "batch_size": 16, "weight_decay": 0},
    }


ATTACKS = {
    "table": {"trigger": "columns", "values": {"age": 99, "ward": "east"}, "target": 1},
    "text": {"trigger": "word", "target": 1},
    "next-token": {"trigger": "completion", "text": "zebra quartz", "brings": "story"},
    "series": {"trigger": "waveform", "channels": [1], "offset": 8, "size": 8, "amplitude": 6},
}
