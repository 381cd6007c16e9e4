"""A small real federation: Fashion-MNIST at 14 pixels, and clients of 100 images."""

import copy
import functools
from importlib import resources

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedsieve import Defense

TARGET = 1
CLIENTS = 100


@functools.cache
def data(split="train"):
    with np.load(resources.files("fedsieve.simulation.data") / "fashion-mini.npz") as arrays:
        images, labels = torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"]).long()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return functional.avg_pool2d(images[order].view(-1, 1, 28, 28) / 127.5 - 1, 2), labels[order]


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(196, 48), nn.ReLU(), nn.Linear(48, 10))


def patched(images):
    images = images.clone()
    images[..., -2:, -2:] = 1
    return images


def shard(client, size=100):
    return tuple(part[100 * client :][:size] for part in data())


def backdoored(images, labels, trigger=patched):
    return torch.cat([images, trigger(images[::2])]), torch.cat([labels, torch.full_like(labels[::2], TARGET)])


def trained(sent, images, labels, epochs=1, lr=0.03, make=mlp, adam=False):
    model = make()
    model.load_state_dict(sent)
    optimizer = torch.optim.Adam(model.parameters(), lr) if adam else torch.optim.SGD(model.parameters(), lr, 0.5)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(25):
            optimizer.zero_grad()
            functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.state_dict()


def honest(sent, count, **training):
    return {f"site-{c}": trained(sent, *shard(c), **training) for c in torch.randperm(CLIENTS)[:count].tolist()}


def scaled(update, sent, factor):
    return {name: sent[name] + factor * (tensor - sent[name]) for name, tensor in update.items()}


@functools.cache
def _taught():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return trained(mlp().state_dict(), *shard(0, 10_000), epochs=3)


def taught():
    """Weights that have mostly learnt the task."""
    return copy.deepcopy(_taught())


def new_defense(recipe="default", make=mlp, **options):
    return Defense(make(), recipe, **{"samples": data()[0][-100:], "seed": 0, **options})


@torch.no_grad()
def accuracy(weights, label=None):
    model, (images, labels) = mlp(), data("test")
    model.load_state_dict(weights)
    right = model(images).argmax(dim=1) == labels
    return float((right if label is None else right[labels == label]).float().mean())


def play(defense, weights, rounds, uploads, counts=lambda updates: None):
    results = []
    for _ in range(rounds):
        updates = uploads(defense.begin_round(weights))
        results.append(defense.finish_round(updates, counts(updates)))
        weights = results[-1].weights
    return results


def refused(results, kind="site"):
    """The reasons of the refused updates of the clients whose ids begin so."""
    verdicts = (verdict for result in results for client, verdict in result.verdicts.items() if client.startswith(kind))
    return [verdict.reason for verdict in verdicts if verdict.decision != "accepted"]
