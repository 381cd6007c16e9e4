"""One pass through the frozen front of a model, for many weight vectors."""

import kinds
import pytest
import torch
from helpers import cohort, images, tiny_model
from torch import nn

from fedsieve import Defense
from fedsieve.core import front
from fedsieve.stages import Guard, Mean


class Ending(nn.Module):
    """A frozen layer, and what `rest` does with its result and a head."""

    def __init__(self, rest):
        super().__init__()
        self.first, self.head, self.rest = nn.Linear(6, 3).requires_grad_(False), nn.Linear(3, 3), rest

    def forward(self, rows):
        return self.rest(self.first(rows), self.head)


def hidden_from_python(x, head):
    with torch._C.DisableTorchFunction():
        scale = head.weight.sum()
    return head(x) * scale


def ending(rest):
    return lambda: (Ending(rest), kinds.table())


MODELS = {
    "plain": ending(lambda x, head: head(x.tanh())),
    "residual in place": ending(lambda x, head: x.add_(head(x.tanh()))),
    "branching": ending(lambda x, head: head(x) if head.weight[0, 0] * 1e4 % 2 < 1 else -head(x)),
    "reading a number": ending(lambda x, head: head(x) * head.bias.sum().item()),
    "through NumPy": ending(lambda x, head: head(x) + torch.tensor(head.bias.detach().numpy())),
    "compiled": ending(hidden_from_python),
    "nothing frozen": kinds.KINDS["series"],
    "lora": kinds.KINDS["lora"],
}


def server_of(model, samples):
    server = Defense(model, [Guard(), Mean()], samples=samples, seed=0)._server
    start = server.replica.weights()
    return server, [start + 0.1 * torch.rand_like(start) for _ in range(5)]


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_are_those_of_whole_passes(name):
    server, vectors = server_of(*MODELS[name]())
    for weights in vectors:
        expected = server.spare.load(weights).predict(server.samples)
        torch.testing.assert_close(server.shared_front()(weights), expected)
    if not server.inputs.tokens:
        rows = server.samples.clone().requires_grad_()
        shared = server.shared_front(rows)
        (found,) = torch.autograd.grad(sum(shared(weights).square().sum() for weights in vectors), rows)
        each = [torch.autograd.grad(server.spare.load(w)(rows).square().sum(), rows)[0] for w in vectors]
        torch.testing.assert_close(found, sum(each), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("room", "once"), [(front._MOST_BYTES, True), (100, False)])
def test_the_front_runs_once_for_the_servers_samples_if_its_results_fit(room, once, monkeypatch):
    monkeypatch.setattr(front, "_MOST_BYTES", room)
    model, passes = tiny_model(), []
    model[0].register_forward_hook(lambda *_: passes.append(1))
    guard, weights = Defense(model, [Guard(), Mean()], samples=images(), seed=0), model[4:].state_dict()
    guard.begin_round(weights)
    passes.clear()
    for seed in range(3):
        weights = guard.finish_round(cohort(guard.begin_round(weights), seed=seed)).weights
    assert (len(passes) == 1) == once


def test_a_model_that_only_reads_its_device_on_a_change_of_mode_still_shares():
    class Reading(Ending):
        def train(self, mode=True):
            self.place = torch.device(self.first.weight.device.type)
            return super().train(mode)

    server, _ = server_of(Reading(lambda x, head: head(x)), kinds.table())
    assert server.blueprint.shares_front
    assert server.replica.module.first.weight.data_ptr() == server.spare.module.first.weight.data_ptr()
