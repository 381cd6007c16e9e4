"""The trigger bank's arithmetic."""

import pytest
import torch
from helpers import images, tiny_model
from torch import nn

from fedsieve import Defense
from fedsieve.core.server import Server
from fedsieve.core.stage import Context
from fedsieve.stages.bank import scoring
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.sketch import Sketcher, Whitener, unit


def server_of(model):
    return Server(model, images(32), None, None, 0, 1.0)


def test_whitening_shrinks_what_every_update_has():
    sketcher = Sketcher(server_of(nn.Sequential(nn.Flatten(), nn.Linear(64, 10))))
    common, rare = torch.eye(64)[:2].repeat(1, 10)
    whiten = Whitener(sketcher, 0.1 * torch.randn(40, 640) + 5 * torch.randn(40, 1) * common)
    lengths = whiten(torch.stack([common, rare])).norm(dim=1)
    assert lengths[1] > 10 * lengths[0]


def test_a_large_model_has_a_small_sketch_with_its_whole_output_layer():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 100))
    sketcher = Sketcher(server_of(model))
    assert sum(sketcher.sizes) < 300_000
    assert len(sketcher.layers[-1].rows) == 100


def test_the_response_to_images_is_the_whitened_product_with_their_signature():
    # Linear in its weights, so the finite difference is exact. Three blocks, the last one padded.
    server = server_of(nn.Sequential(nn.Upsample((23, 22)), nn.Flatten(), nn.Linear(506, 4)).double())
    sketcher, sent = Sketcher(server), server.replica.weights()
    lens = Lens(Context(server, 1, 0, sent, sent, {}), sketcher, None)
    update = torch.randn(sum(sketcher.sizes), dtype=torch.float64)
    lens.aim(update)
    ratios = []
    for label in range(4):
        triggered = lens.judging + torch.randn(1, 8, 8)
        response = (lens.response(triggered) - lens.response(lens.judging))[:, label].sum()
        ratios.append(float(response / (lens.whiten(lens.signature(triggered, label)[None])[0] @ update)))
    assert ratios[0] > 0
    assert ratios == pytest.approx([ratios[0]] * 4)


@pytest.mark.parametrize("attackers", [0, 4, 26])
def test_the_null_is_the_honest_updates_even_in_a_minority(attackers):
    responses = torch.randn(40, dtype=torch.float64)
    responses[:attackers] += 30
    null = scoring.Null.of(responses, torch.zeros(40))
    assert null.size == 40 - attackers
    assert null.mean == pytest.approx(float(responses[attackers:].mean()))


@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_the_threshold_gives_the_rate_that_was_asked_for(rate):
    deviations = torch.distributions.StudentT(20.0).sample((20_000, 5)).double()
    scores = scoring.scores(deviations, 40, torch.zeros(5), usual_fit=9, tries=5).amax(dim=1)
    assert float((scores > scoring.threshold(rate)).float().mean()) == pytest.approx(rate, rel=0.2)


def test_a_search_fitting_its_own_update_as_usual_convicts_nobody():
    own, other = scoring.scores(torch.tensor([9.0, 9.0]).double(), 40, torch.tensor([1.0, 0.0]), usual_fit=9, tries=10)
    assert own < 0 < scoring.threshold(0.002) < other


def test_a_model_with_no_plain_output_layer_is_judged_too():
    model = nn.Sequential(*tiny_model(classes=6), nn.Unflatten(1, (3, 2)), nn.MaxPool1d(2), nn.Flatten())
    defense = Defense(model, samples=images(), seed=0)
    sent = defense.begin_round(model.state_dict())
    updates = {client: sent | {"4.weight": sent["4.weight"] + 0.01 * torch.randn(6, 144)} for client in range(7)}
    assert all("trigger" in verdict.scores for verdict in defense.finish_round(updates).verdicts.values())


def test_a_sketch_of_tiny_values_has_length_one():
    assert unit(torch.full((50,), 1e-30)).norm() == pytest.approx(1)
    assert not unit(torch.zeros(50)).any()


def test_no_one_update_sets_a_layers_whitening():
    sketcher = Sketcher(server_of(nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Linear(10, 10))))
    usual, probe = torch.randn(40, 740) * torch.tensor([1.0] * 640 + [0.001] * 100), torch.randn(1, 740)
    odd = torch.cat([torch.zeros(1, 640), torch.randn(1, 100)], dim=1)
    plain, swayed = (Whitener(sketcher, unit(s))(probe).norm() for s in (usual, torch.cat([usual, odd])))
    assert swayed > 0.7 * plain
