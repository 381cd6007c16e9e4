"""Clean training before the first round, cached on disk."""

import hashlib
import math

import filelock
import torch
from torch import Tensor

from fedsieve.core import seeds, storage
from fedsieve.defense import Defense
from fedsieve.simulation import cache
from fedsieve.simulation.config import Training
from fedsieve.simulation.training import Job
from fedsieve.simulation.world import World

_CENTRAL = Training(optimizer="adam", lr=3e-3, weight_decay=0)


def starting_weights(world: World) -> dict[str, Tensor]:
    """The model after the scenario's warm-up. Processes that need the same one wait for the first."""
    warmup = world.scenario.warmup
    if not warmup.epochs and not warmup.rounds:
        return world.initial
    folder = cache.folder("warmup")
    path = folder / f"{_fingerprint(world)}.safetensors"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            storage.save_tree(path, _federated(world, _central(world)))
    return storage.load_tree(path, world.device)


def _fingerprint(world: World) -> str:
    """Covers all that the result depends on, by content, so that an edited file or model is not mistaken."""
    scenario = world.scenario
    settings = [scenario.seed, scenario.warmup, scenario.data.augment, scenario.precision, world.trainer.model]
    tensors = [world.pool.values, world.pool.labels, *world.initial.values(), *world.trainer.staying.values()]
    if scenario.warmup.rounds:
        settings += [scenario.federation, scenario.training]
        tensors += [] if world.pool.groups is None else [world.pool.groups]
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _central(world: World) -> dict[str, Tensor]:
    if not (epochs := world.scenario.warmup.epochs):
        return world.initial
    settings = _CENTRAL.model_copy(update={"epochs": epochs})
    seed = seeds.derive(world.scenario.seed, "warmup")
    job = Job(world.pool, settings, seed, decay=lambda done: (1 + math.cos(math.pi * done)) / 2)
    return world.trainer.fit(world.initial, job)


def _federated(world: World, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    federation = world.scenario.federation
    server = Defense(world.trainer.model, "fedavg", server_lr=federation.server_lr, min_updates=1)
    for number in range(-world.scenario.warmup.rounds, 0):
        sent = server.begin_round(weights)
        jobs = {client: world.job(client, number) for client in world.cohort(number)}
        updates = dict(zip(jobs, world.lanes.train(sent, list(jobs.values())), strict=True))
        counts = {client: len(job.images) for client, job in jobs.items()} if federation.weighted else None
        weights = server.finish_round(updates, counts).weights
    return weights
