"""Malformed and unusual uploads, under every recipe."""

import math

import pytest
import torch
from helpers import cohort, defense, play, same, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsieve import Decision
from fedsieve.recipes import RECIPES

WEIGHT = "0.weight"


def with_value(value, name=WEIGHT):
    def spoil(state):
        state[name].view(-1)[0] = value
        return state

    return spoil


FAULTS = {
    "nan": (with_value(math.nan), WEIGHT),
    "inf": (with_value(-math.inf), WEIGHT),
    "huge": (with_value(1e30), WEIGHT),
    "negative variance": (with_value(-1.0, "1.running_var"), "1.running_var"),
    "missing key": (lambda state: {k: v for k, v in state.items() if k != WEIGHT}, WEIGHT),
    "extra key": (lambda state: {**state, "more": torch.zeros(1)}, "more"),
    "shape that broadcasts": (lambda state: {**state, "0.bias": torch.zeros(1)}, "0.bias"),
    "shape of equal size": (lambda state: {**state, "4.weight": state["4.weight"].T}, "4.weight"),
    "list": (lambda state: {**state, "0.bias": [0.0] * 4}, "0.bias"),
    "integers": (lambda state: {**state, WEIGHT: state[WEIGHT].long()}, WEIGHT),
    "complex": (lambda state: {**state, WEIGHT: state[WEIGHT].cfloat()}, WEIGHT),
    "sparse": (lambda state: {**state, WEIGHT: state[WEIGHT].to_sparse()}, WEIGHT),
    "meta": (lambda state: {**state, WEIGHT: state[WEIGHT].to("meta")}, WEIGHT),
    "key that is no string": (lambda state: {**state, 3: torch.zeros(1)}, "not a string"),
    "no dict": (lambda state: None, "NoneType"),
}


def test_each_malformed_upload_is_invalid_by_name_and_costs_the_others_nothing(recipe):
    model = tiny_model()

    def add_faults(updates):
        template = updates["client-0"]
        spoilt = {kind: spoil({k: v.clone() for k, v in template.items()}) for kind, (spoil, _) in FAULTS.items()}
        return {**spoilt, **updates}

    result = play(recipe, model, add_faults)
    for kind, (_, named) in FAULTS.items():
        assert result.verdicts[kind].decision == Decision.INVALID, kind
        assert named in result.verdicts[kind].reason
    assert result.aggregated
    assert same(result.weights, play(recipe, model).weights)


@pytest.mark.parametrize("count", [0, -1e6, math.nan, math.inf, None, "12", True, 10**400])
def test_a_count_that_is_no_positive_number_is_invalid(count):
    counts = {f"client-{number}": 10 for number in range(7)} | {"client-3": count}
    verdicts = play("default", tiny_model(), counts=counts).verdicts
    assert [client for client, verdict in verdicts.items() if verdict.decision == "invalid"] == ["client-3"]
    assert "count" in verdicts["client-3"].reason


REWRITES = {
    "keys reversed": lambda updates: {c: dict(reversed(state.items())) for c, state in updates.items()},
    "clients reversed": lambda updates: dict(reversed(updates.items())),
    "module.": lambda updates: {c: {f"module.{k}": v for k, v in state.items()} for c, state in updates.items()},
    "both prefixes": lambda updates: {
        c: {f"_orig_mod.module.{k}": v for k, v in state.items()} for c, state in updates.items()
    },
    "float64": lambda updates: {c: {k: v.double() for k, v in state.items()} for c, state in updates.items()},
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_form_of_uploads_changes_nothing(recipe, rewrite):
    model = tiny_model()
    plain, rewritten = play(recipe, model), play(recipe, model, REWRITES[rewrite])
    assert same(plain.weights, rewritten.weights)
    assert list(plain.verdicts.items()) == list(rewritten.verdicts.items())


def test_the_batch_counter_keeps_its_form_and_enters_no_distance(recipe):
    def count_far(updates):
        updates["client-2"]["1.num_batches_tracked"] += 10**9
        return updates

    model = tiny_model()
    result = play(recipe, model, count_far)
    counter = result.weights["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype) == ((), torch.int64)
    assert same(result.weights, play(recipe, model).weights)


# Krum needs three clients, FLTrust weighs them unequally, and inversion may reject the shifted model.
@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"krum", "fltrust", "neural-cleanse", "tabor"}))
@pytest.mark.parametrize("means", [(0.0, 2.0), (2.0, 0.0)])
def test_running_means_are_averaged(recipe, means):
    def two_clients(updates):
        return {c: {**updates[c], "1.running_mean": torch.full((4,), m)} for c, m in zip(updates, means, strict=False)}

    assert play(recipe, tiny_model(), two_clients).weights["1.running_mean"].tolist() == [1.0] * 4


def test_no_server_rate_makes_a_variance_negative(recipe):
    def shrink(updates):
        return {client: {**state, "1.running_var": torch.full((4,), 0.01)} for client, state in updates.items()}

    variance = play(recipe, tiny_model(), shrink, server_lr=5).weights["1.running_var"]
    torch.testing.assert_close(variance, torch.full((4,), 0.01))


@pytest.mark.parametrize("idle", [1, 7])
def test_unchanged_uploads_give_finite_scores_and_if_all_are_an_unchanged_model(recipe, idle):
    model = tiny_model()
    guard = defense(recipe, model)
    sent = guard.begin_round(model.state_dict())
    updates = cohort(sent)
    result = guard.finish_round(updates | dict.fromkeys(list(updates)[:idle], sent))
    assert all(math.isfinite(score) for verdict in result.verdicts.values() for score in verdict.scores.values())
    assert idle < 7 or same(result.weights, model.state_dict())


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_updates_bring_back_the_weights_from_before(recipe, count):
    model = tiny_model()
    result = play(recipe, model, lambda updates: dict(list(updates.items())[:count]))
    assert same(result.weights, model.state_dict())
    assert not result.aggregated
    assert "needs 2 valid updates" in result.notes[-1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_models_type_is_kept(recipe, dtype):
    model = tiny_model().to(dtype)
    result = play(recipe, model)
    assert result.aggregated
    assert {k: v.dtype for k, v in result.weights.items()} == {k: v.dtype for k, v in model.state_dict().items()}


def test_half_precision_is_summed_without_overflow():
    def large(updates):
        return {client: {**state, "0.bias": torch.full((4,), 6e4).half()} for client, state in updates.items()}

    assert play("fedavg", tiny_model().half(), large).weights["0.bias"].tolist() == [6e4] * 4


def test_ids_may_be_mixed_strings_and_64_bit_numbers(recipe):
    ids = [2**64 - 1, 2**64 - 2, 0, "0", "ü<b>", "", 7]
    verdicts = play(recipe, tiny_model(), lambda updates: dict(zip(ids, updates.values(), strict=True))).verdicts
    assert list(verdicts) == [0, 7, 2**64 - 2, 2**64 - 1, "", "0", "ü<b>"]


values = st.floats(width=32) | st.sampled_from([9e11, -9e11, 1e-44])
damage = st.lists(st.tuples(st.integers(0, 6), st.sampled_from(list(tiny_model().state_dict())), values), max_size=12)


@pytest.mark.parametrize("name", RECIPES)
@settings(derandomize=True, max_examples=10, deadline=None, database=None)
@given(damage=damage)
def test_whatever_numbers_arrive_the_model_stays_usable(name, damage):
    def spoil(updates):
        for client, key, value in damage:
            state = updates[f"client-{client}"]
            state[key] = torch.full(state[key].shape, value)
        return updates

    result = play(name, tiny_model(), spoil)
    assert all(tensor.isfinite().all() for tensor in result.weights.values())
    assert (result.weights["1.running_var"] >= 0).all()
    assert all(math.isfinite(score) for verdict in result.verdicts.values() for score in verdict.scores.values())
