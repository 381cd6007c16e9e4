"""Models as people really build them: each works in every round, or is refused at construction with advice."""

import threading

import federation
import pytest
import torch
from helpers import cohort, defense, images, play, tiny_model
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fedsieve import Defense


class Net(nn.Module):
    def __init__(self, forward=lambda self, x: self.head(self.body(x))):
        super().__init__()
        *body, self.head = tiny_model()
        self.body, self.run = nn.Sequential(*body), forward

    def forward(self, x):
        return self.run(self, x)


class TrainReturnsNothing(Net):
    def train(self, mode=True):
        super().train(mode)


class NeedsItsEval(Net):
    def train(self, mode=True):
        self.noise = float(mode)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x + self.noise * torch.randn_like(x))


def changed(change):
    change(model := Net())
    return model


def keeping(self, x):
    self.kept = [self.body(x)]
    return self.head(self.kept[0])


def cached(self, x):
    if not hasattr(self, "fixed"):
        self.fixed = self.head.weight.detach().clone()
    return self.body(x) @ self.fixed.T


def without_gradients(self, x):
    with torch.no_grad():
        features = self.body(x)
    return self.head(features)


WORKING = {
    "weight_norm": lambda: changed(lambda model: nn.utils.weight_norm(model.head)),
    "spectral_norm": lambda: changed(lambda model: nn.utils.spectral_norm(model.head)),
    "pruned": lambda: changed(lambda model: prune.l1_unstructured(model.body[0], "weight", 0.3)),
    "kept activation": lambda: changed(lambda model: keeping(model, images())),
    "keeps each activation": lambda: Net(keeping),
    "backward hook": lambda: changed(lambda model: model.head.register_full_backward_hook(lambda *_: 1 / 0)),
    "train returns nothing": TrainReturnsNothing,
    "needs its eval": NeedsItsEval,
    "squeezes": lambda: Net(lambda self, x: self.head(self.body(x)).squeeze()),
    "normalises in place": lambda: Net(lambda self, x: self.head(self.body(x.div_(2)))),
    "dict": lambda: Net(lambda self, x: {"logits": self.head(self.body(x))}),
    "checkpointed": lambda: Net(lambda self, x: self.head(checkpoint(self.body, x, use_reentrant=False))),
    "head at zero": lambda: changed(lambda model: nn.init.zeros_(model.head.weight)),
    "BatchNorm on vectors": lambda: nn.Sequential(tiny_model(), nn.BatchNorm1d(3)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["default", "indicator", "detrigger"])
@pytest.mark.parametrize("kind", WORKING)
def test_an_ordinary_model_works_with_an_awkward_number_of_samples(kind, name):
    model, samples = WORKING[kind](), images(17)
    guard, weights = defense(name, model, samples=samples, labels=None), model.state_dict()
    for number in range(2):
        result = guard.finish_round(cohort(guard.begin_round(weights), seed=number))
        assert result.aggregated
        weights = result.weights
    assert torch.equal(guard._server.samples, samples)


REFUSED = {
    "use_reentrant=False": lambda: Net(lambda self, x: self.head(checkpoint(self.body, x, use_reentrant=True))),
    "not by no_grad": lambda: Net(without_gradients),
    "no gradient reaches 'head.weight'": lambda: Net(lambda self, x: self.body(x) @ self.head.weight.detach().T),
    "TorchScript": lambda: torch.jit.script(tiny_model()),
    "cannot be copied": lambda: changed(lambda model: setattr(model, "lock", threading.Lock())),
    "any number of images": lambda: Net(lambda self, x: self.head(self.body(x).view(2, -1))),
    "do not follow the weights": lambda: Net(cached),
    "leave the model's outputs as they were": lambda: Net(lambda self, x: x.flatten(1)[:, :3]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("advice", REFUSED)
def test_a_model_that_cannot_be_judged_is_refused_at_once(advice):
    with pytest.raises(ValueError, match=advice):
        defense("default", REFUSED[advice]())


def test_a_recipe_is_not_refused_for_what_it_never_does():
    assert play("median", Net(without_gradients)).aggregated


def test_all_problems_are_listed_at_once():
    with pytest.raises(ValueError, match=r"(?s)There are 4 problems.*server_lr.*at least 8.*its input.*its weights"):
        Defense(Net(without_gradients), samples=images(3), server_lr=0)


@pytest.mark.parametrize("name", ["default", "indicator", "detrigger", "fltrust"])
@pytest.mark.parametrize(
    "samples", [images(1).repeat(16, 1, 1, 1), images().mean(dim=(2, 3), keepdim=True) + 0 * images()]
)
def test_blank_or_equal_samples_are_refused(name, samples):
    with pytest.raises(ValueError, match="blank or repeat"):
        defense(name, tiny_model(), samples=samples)


def test_a_frozen_layer_stays_and_whoever_moves_it_is_told(recipe):
    def only_one_moves_it(updates):
        rounded = {name: tensor.half() for name, tensor in frozen.items()}
        return {c: u if c == "client-0" else u | (rounded if c == "client-1" else frozen) for c, u in updates.items()}

    model = tiny_model()
    frozen = {f"0.{name}": tensor.clone() for name, tensor in model[0].requires_grad_(False).state_dict().items()}
    guard = defense(recipe, model)
    sent = guard.begin_round(model.state_dict())
    result = guard.finish_round(only_one_moves_it(cohort(sent)))
    assert result.aggregated
    assert all(torch.equal(weights[name], frozen[name]) for name in frozen for weights in (sent, result.weights))
    assert [client for client, verdict in result.verdicts.items() if "frozen" in verdict.reason] == ["client-0"]


def test_a_model_with_all_gradients_off_still_learns():
    model = tiny_model().requires_grad_(False)
    assert not torch.equal(play("default", model).weights["0.weight"], model[0].weight)


class LowRank(nn.Linear):
    """Trains two thin factors, and folds their product into the weight in eval()."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down, self.up = nn.Parameter(torch.randn(8, inputs) / inputs**0.5), nn.Parameter(torch.zeros(outputs, 8))
        self.weight.requires_grad_(False)
        self.folded = False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data.add_((self.up @ self.down).data, alpha=-1 if mode else 1)
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.folded else x @ self.down.T @ self.up.T)


class Unfolded(LowRank):
    train = nn.Linear.train


def adapted(layer):
    return lambda: nn.Sequential(nn.Flatten(), layer(196, 48), nn.ReLU(), layer(48, 10))


@pytest.mark.parametrize(
    ("plain", "awkward"),
    [(adapted(Unfolded), adapted(LowRank)), (federation.mlp, lambda: federation.mlp().append(nn.Softmax(dim=1)))],
    ids=["adapters that fold", "softmax"],
)
def test_a_backdoor_is_caught_as_in_the_plain_model(plain, awkward):
    def attacked(sent):
        poisoned = (federation.backdoored(*federation.shard(100 + at)) for at in range(3))
        bad = {f"bad-{at}": federation.trained(sent, *own, **training) for at, own in enumerate(poisoned)}
        return federation.honest(sent, 7, **training) | bad

    training, caught = {"make": plain, "epochs": 4}, []
    for make in (plain, awkward):
        torch.manual_seed(0)
        guard, start = federation.new_defense(make=make), plain().state_dict() | federation.taught()
        calm = federation.play(guard, start, 3, lambda sent: federation.honest(sent, 10, **training))
        results = federation.play(guard, calm[-1].weights, 4, attacked)
        caught.append(sum(f"label {federation.TARGET}" in reason for reason in federation.refused(results, "bad")))
        assert not federation.refused(calm + results)
    assert caught[1] >= caught[0] >= 4
