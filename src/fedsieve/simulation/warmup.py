"""Clean training before the first round, cached on disk."""

import hashlib
import math

import filelock
import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core import seeds, storage
from fedsieve.defense import Defense
from fedsieve.simulation import cache
from fedsieve.simulation.config import Training
from fedsieve.simulation.training import Job
from fedsieve.simulation.world import World

_CENTRAL = Training(optimizer="adam", lr=3e-3, weight_decay=0)
_HEAD_STEPS, _HEAD_RATE, _HEAD_DECAY = 200, 0.02, 0.02


def starting_weights(world: World) -> dict[str, Tensor]:
    """The model after the scenario's warm-up. Processes that need the same one wait for the first."""
    warmup = world.scenario.warmup
    if not (warmup.head or warmup.epochs or warmup.rounds):
        return world.initial
    folder = cache.folder("warmup")
    path = folder / f"{_fingerprint(world)}.safetensors"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            storage.save_tree(path, _federated(world, _central(world, _with_fitted_head(world))))
    return storage.load_tree(path, world.device)


def _fingerprint(world: World) -> str:
    """Covers all that the result depends on, by content, so that an edited file or model is not mistaken."""
    scenario = world.scenario
    settings = [scenario.seed, scenario.warmup, scenario.data.augment, scenario.precision, world.trainer.model]
    tensors = [world.pool.values, world.pool.labels, *world.initial.values(), *world.trainer.staying.values()]
    if scenario.warmup.head:
        settings += [_HEAD_STEPS, _HEAD_RATE, _HEAD_DECAY]
    if scenario.warmup.rounds:
        settings += [scenario.federation, scenario.training]
        tensors += [] if world.pool.groups is None else [world.pool.groups]
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _with_fitted_head(world: World) -> dict[str, Tensor]:
    """A rate that a pretrained backbone survives is far too low to teach a new head, so that is fitted first."""
    if not world.scenario.warmup.head:
        return world.initial
    trainer, pool = world.trainer, world.pool
    if trainer.head.bias is None:
        raise ValueError("warmup.head needs a model whose last linear layer has a bias.")
    trainer.load(world.initial)
    trainer.model.eval()
    with torch.no_grad():
        features = torch.cat([trainer.features(pool[at : at + 64].inputs())[0] for at in range(0, len(pool), 64)])
    # Features are centred and scaled for the fit, so that one rate and one decay serve every backbone.
    head, mean = trainer.head, features.mean(dim=0)
    spread = (features - mean).square().mean().sqrt().clamp(min=1e-6)
    features = (features - mean) / spread
    optimizer = torch.optim.Adam(head.parameters(), _HEAD_RATE, weight_decay=_HEAD_DECAY)
    for _ in range(_HEAD_STEPS):
        optimizer.zero_grad()
        functional.cross_entropy(head(features), pool.labels).backward()
        optimizer.step()
    with torch.no_grad():
        head.weight.div_(spread)
        head.bias.sub_(head.weight @ mean)
    return trainer.weights()


def _central(world: World, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if not (epochs := world.scenario.warmup.epochs):
        return weights
    settings = _CENTRAL.model_copy(update={"epochs": epochs})
    seed = seeds.derive(world.scenario.seed, "warmup")
    job = Job(world.pool, settings, seed, decay=lambda done: (1 + math.cos(math.pi * done)) / 2)
    return world.trainer.fit(weights, job)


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
