"""The trigger bank's arithmetic."""

import numpy as np
import pytest
import torch
from helpers import images, tiny_model
from torch import nn

from fedsieve import Defense, stages
from fedsieve.core.geometry import unit
from fedsieve.core.server import Server
from fedsieve.spaces.base import Trigger
from fedsieve.stages.bank import null
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.sketch import Sketcher, Whitener

CLIENTS = np.arange(40).astype(str)


def server_of(model, samples=None):
    return Server(model, images(32) if samples is None else samples, None, None, 0, 1.0)


def lens_of(server):
    return Lens(server, server.replica.weights(), Sketcher(server), torch.Generator().manual_seed(0))


def test_whitening_shrinks_what_all_data_has():
    sketcher = Sketcher(server_of(nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias=False))))
    common, rare = torch.eye(64)[:2].repeat(1, 10)
    whiten = Whitener(sketcher, 0.1 * torch.randn(40, 640) + 5 * torch.randn(40, 1) * common)
    lengths = whiten(torch.stack([common, rare])).norm(dim=1)
    assert lengths[1] > 10 * lengths[0]


def test_a_large_model_has_a_small_sketch_with_every_tensor_and_its_whole_output_layer():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 100))
    sketcher = Sketcher(server_of(model))
    assert sum(sketcher.sizes) < 300_000
    assert [layer.slot.source for layer in sketcher.layers] == list(model.state_dict())
    assert len(sketcher.layers[-2].rows) == 100


@pytest.mark.parametrize("seed", range(3))
def test_a_sketch_added_to_weights_is_read_back(seed):
    torch.manual_seed(seed)
    width = int(torch.randint(90, 400, ()))
    model = nn.Sequential(nn.EmbeddingBag(3000, width), nn.LayerNorm(width), nn.Linear(width, 3))
    server = server_of(model, torch.randint(3000, (8, 5)))
    sketcher, zero = Sketcher(server), torch.zeros(server.layout.size)
    sketch = sketcher.of_delta(torch.randn_like(zero))
    torch.testing.assert_close(sketcher.of_delta(sketcher.added(zero, sketch)), sketch)


def test_the_response_to_rows_is_the_whitened_product_with_their_signature():
    # Linear in its weights, so the finite difference is exact. Six blocks, the last one padded.
    lens = lens_of(server_of(nn.Sequential(nn.Upsample((23, 22)), nn.Flatten(), nn.Linear(506, 4, False)).double()))
    update = torch.randn(sum(lens.sketcher.sizes), dtype=torch.float64)
    lens.aim(update)
    ratios = []
    for label in range(4):
        trigger = Trigger(False, torch.randn(1, 1, 8, 8).double())
        response = (lens.response(lens.space.apply(trigger, lens.judging)) - lens.response(lens.judging))[:, label]
        signature, factor = lens.signature(trigger, label)
        ratios.append(float(response.sum() * factor / (signature @ update)))
    assert ratios[0] > 0
    assert ratios == pytest.approx([ratios[0]] * 4)


def test_no_one_update_sets_a_layers_scale():
    lens = lens_of(server_of(nn.Sequential(nn.Flatten(), nn.Linear(64, 10, False), nn.Linear(10, 10, False))))
    usual, probe = unit(torch.randn(40, 740) * torch.tensor([1.0] * 640 + [0.1] * 100)), torch.randn(1, 740)
    odd = unit(torch.cat([torch.zeros(1, 640), torch.randn(1, 100)], dim=1))
    plain, swayed = (lens.whitening_for(updates)(probe).norm() for updates in (usual, torch.cat([usual, odd])))
    assert swayed > 0.7 * plain


@pytest.mark.parametrize("attackers", [0, 4, 26])
def test_the_spread_is_that_of_the_honest_updates_even_in_a_minority(attackers):
    responses = np.random.default_rng(0).normal(size=40)
    honest = np.square(responses[attackers:]).mean() ** 0.5
    responses[:attackers] += 30
    assert null.spread(responses, CLIENTS, honest, 40 / 3) == pytest.approx(honest)


def test_attackers_who_answer_far_below_zero_frame_nobody():
    responses = np.array([-5.0] * 16 + [1.0] * 24)
    assert (responses / null.spread(responses, CLIENTS, 0.1, 40 / 3)).max() < 1


def test_a_search_fitting_its_own_update_as_usual_convicts_nobody():
    own, other = null.excess(np.array([9.0, 9.0]), np.array([1.0, 0.0]), np.array([True, False]), [9.0] * 30, 6)
    assert abs(own) < 1 and other == 9
    own, other = null.excess(np.array([9.0, 9.0]), np.array([1.0, 0.0]), np.array([True, False]), [9.0] * 30, 9)
    assert own <= 0 < null.threshold(0.002) < other


def test_only_other_clients_corroborate():
    scores = np.array([8.0, 8, 8, 0, 0])
    assert null.corroborated(scores, np.array(list("aaabc")))[0] == 4
    assert null.corroborated(scores, np.array(list("abcde")))[0] == 8


def test_a_proven_trigger_convicts_its_source_and_spares_a_faint_answer():
    deviations, scores = np.array([20.0, 20, 20, 6.5]), np.array([1.0, 9, 9, 6])
    assert (null.settled(scores, deviations, scores > 5.5, CLIENTS[:4], 5.5) > 5.5).tolist() == [
        True,
        True,
        True,
        False,
    ]
    assert null.settled(scores, deviations, scores > 5.5, np.array(list("abbb")), 5.5) is scores


def test_attackers_can_raise_the_bar_only_so_far():
    assert 1.3 < null.unrest([1000.0] * 200) <= null.SWAY


def test_a_model_with_no_plain_output_layer_is_judged_too():
    model = nn.Sequential(*tiny_model(classes=6), nn.Unflatten(1, (3, 2)), nn.MaxPool1d(2), nn.Flatten())
    defense = Defense(model, samples=images(), seed=0)
    sent = defense.begin_round(model.state_dict())
    updates = {client: sent | {"4.weight": sent["4.weight"] + 0.01 * torch.randn(6, 144)} for client in range(7)}
    assert all("trigger" in verdict.scores for verdict in defense.finish_round(updates).verdicts.values())


@pytest.mark.parametrize("hunts", [(), ("sequel",), ("suspect", "guess")])
def test_hunts_that_would_find_nothing_are_refused(hunts):
    with pytest.raises(ValueError, match="hunts must be"):
        stages.TriggerBank(hunts=hunts)


def test_a_sketch_of_tiny_values_has_length_one():
    assert unit(torch.full((50,), 1e-30)).norm() == pytest.approx(1)
    assert not unit(torch.zeros(50)).any()
