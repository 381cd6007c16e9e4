"""Triggers in each kind of input."""

import kinds
import pytest
import torch
from torch import nn

from fedsieve import Defense, spaces


def space_of(model, samples, **terms):
    return spaces.of(Defense(model, samples=samples, seed=0, **terms)._server, torch.Generator().manual_seed(0))


def climbed(space, gain, wide=False):
    trigger = space.start(wide)
    for step in range(space.steps):
        trigger = space.improved(trigger, space.rows[: space.batch], gain, step / space.steps)
    return trigger


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(3, 20, 30), (20, 30, 3), (2, 50), (50, 2), (1, 15, 16, 17), (1, 2, 2)])
def test_a_spot_is_found_at_any_place_and_stays_in_range(shape, seed):
    torch.manual_seed(seed)
    samples = torch.rand(16, *shape)
    space = space_of(nn.Sequential(nn.Flatten(), nn.Linear(samples[0].numel(), 30)), samples)
    at = int(torch.randint(samples[0].numel(), ()))
    trigger = climbed(space, lambda rows: rows.flatten(1)[:, at])
    triggered = space.apply(trigger, samples)
    assert trigger.values.flatten()[at] > 0.9 * trigger.values.max() > 0
    assert space.shown(trigger).shape == shape
    assert samples.min() <= triggered.min() and triggered.max() <= samples.max()
    assert (trigger.values != 0).float().mean() <= (0.2 if samples[0].numel() > 4 else 1)


@pytest.mark.parametrize("wide", [False, True])
def test_a_column_of_categories_takes_only_values_that_occur(wide):
    model, samples = kinds.KINDS["categories"]()
    space = space_of(model, samples)
    triggered = space.apply(climbed(space, lambda rows: rows.detach().sum(dim=1), wide), samples)
    assert set(triggered.flatten().tolist()) <= {0, 1, 2, 3, 4}
    assert wide or triggered.sum() > samples.sum()


def test_a_column_that_is_constant_in_the_samples_can_be_a_trigger_and_is_named():
    samples = kinds.table().index_fill(1, torch.tensor(2), 0)
    space = space_of(kinds.mlp(3), samples, columns=list("abcdef"))
    assert space.described(climbed(space, lambda rows: rows[:, 2])).startswith("rows with columns `c` at ")


@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_words_go_over_words_and_leave_markers_and_padding(kind):
    model, samples = kinds.KINDS[kind]()
    space = space_of(model, samples, tokenizer=kinds.Tokenizer())
    trigger, ids = space.start(True), samples["input_ids"]
    triggered = space.main(space.apply(trigger, space.rows))
    assert torch.equal(triggered[ids < 2], ids[ids < 2])
    assert torch.isin(triggered, trigger.values).sum(dim=1).min() >= 3
    last = triggered.gather(1, samples["attention_mask"].sum(dim=1, keepdim=True) - 1)
    assert bool((last == trigger.values[0, -1]).all()) == (kind == "gpt")
