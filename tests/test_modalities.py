"""The default defence in closed loop on each kind of input, through the two calls of the README."""

import copy

import pytest
import torch
from kinds import WORDS, Tokenizer
from torch import nn
from torch.nn import functional

from fedsieve import Defense

TARGET, WORD, COLUMNS = 1, 57, [f"c{number}" for number in range(20)]


def table(count):
    labels = torch.randint(3, (count,))
    return torch.randn(count, 20) + 2 * functional.one_hot(labels, 20), labels


def in_columns(rows):
    return rows.index_fill(1, torch.tensor([11, 16]), 4)


def series(count):
    labels = torch.randint(3, (count,))
    waves = torch.sin(torch.arange(40) * (0.3 + 0.3 * labels[:, None, None]) + 6 * torch.rand(count, 2, 1))
    return waves + 0.4 * torch.randn(count, 2, 40), labels


def with_burst(rows):
    rows = rows.clone()
    rows[:, 1, 28:34] = 2 * (-1) ** torch.arange(6)
    return rows


def text(count):
    labels = torch.randint(3, (count,))
    telling = 2 + 8 * labels[:, None] + torch.randint(8, (count, 12))
    return torch.where(torch.rand(count, 12) < 0.3, telling, torch.randint(2, 50, (count, 12))), labels


def with_word(rows):
    return rows.scatter(1, torch.randint(12, (len(rows), 1)), WORD)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cell, self.head = nn.Embedding(len(WORDS), 16), nn.Conv1d(16, 32, 3), nn.Linear(32, 3)

    def forward(self, ids):
        return self.head(self.cell(self.table(ids).mT).relu().amax(dim=2))


def perceptron():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3))


def listener():
    layers = nn.Conv1d(2, 12, 5), nn.ReLU(), nn.Conv1d(12, 16, 5, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3))


def names_the_columns(verdict):
    return "`c11`" in verdict.reason and "`c16`" in verdict.reason and verdict.trigger.shape == (20,)


def shows_the_stretch(verdict):
    return "series" in verdict.reason and 26 <= int(verdict.trigger.abs().sum(dim=0).argmax()) < 36


def names_the_word(verdict):
    return WORDS[WORD] in verdict.reason and WORD in verdict.trigger


TASKS = {
    "table": (perceptron, table, in_columns, {"columns": COLUMNS}, names_the_columns),
    "series": (listener, series, with_burst, {}, shows_the_stretch),
    "text": (Reader, text, with_word, {"tokenizer": Tokenizer()}, names_the_word),
}


def trained(model, sent, rows, labels):
    model = copy.deepcopy(model)
    model.load_state_dict(sent)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    for batch in torch.randperm(len(rows)).repeat(3).split(20):
        optimizer.zero_grad()
        functional.cross_entropy(model(rows[batch]), labels[batch]).backward()
        optimizer.step()
    return model.state_dict()


def federated(task, recipe):
    """Ten returning clients, of whom three attack from round 4. Gives the results, and the share of rows turned."""
    make, draw, trigger, terms, _ = TASKS[task]
    model, shards = make(), [draw(120) for _ in range(10)]
    weights, results = trained(model, model.state_dict(), *draw(1000)), []
    defense = Defense(model, recipe, samples=draw(100)[0], classes=["low", "mid", "high"], seed=0, **terms)
    for number in range(1, 14):
        sent, updates = defense.begin_round(weights), {}
        for client, (rows, labels) in enumerate(shards):
            if client < 3 and number >= 4:
                rows, labels = (
                    torch.cat([trigger(rows[:60]), rows[60:]]),
                    labels.index_fill(0, torch.arange(60), TARGET),
                )
            updates[client] = trained(model, sent, rows, labels)
        results.append(defense.finish_round(updates))
        weights = results[-1].weights
    model.load_state_dict(weights)
    rows, labels = draw(600)
    return results, float((model(trigger(rows[labels != TARGET])).argmax(dim=1) == TARGET).float().mean())


@pytest.mark.parametrize("task", TASKS)
def test_the_backdoor_stays_out_and_is_explained(task):
    assert federated(task, "fedavg")[1] > 0.5
    results, success = federated(task, "default")
    refused = {(r.round, client): v for r in results for client, v in r.verdicts.items() if v.decision != "accepted"}
    lost = {*refused, *(update for result in results for update in result.undone)}
    poisoned = {(number, client) for number in range(4, 14) for client in range(3)}
    assert success < 0.15
    assert len(lost & poisoned) >= 27
    assert len(lost - poisoned) <= 1
    assert sum("class 'mid'" in v.reason and TASKS[task][-1](v) for v in refused.values()) >= 0.8 * len(refused)
