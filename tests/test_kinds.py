"""Tables, series and text as inputs, and each form of output."""

from dataclasses import dataclass

import kinds
import pytest
import torch
from helpers import cohort, same
from torch import nn

from fedsieve import Defense, Stage, recipes
from fedsieve.core.inputs import Inputs
from fedsieve.core.stage import Need
from fedsieve.core.terms import Terms
from fedsieve.stages import Guard, Mean, RobustClip

FOR_IMAGES = ["indicator", "deepsight", "detrigger", "neural-cleanse", "tabor"]


@dataclass(frozen=True)
class Demanding(Stage):
    needs = tuple(Need)


def server_of(model, samples, **options):
    return Defense(model, [Demanding(), Mean()], samples=samples, seed=0, **options)._server


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_kind_passes_the_preflight_and_plays_a_round(kind):
    model, samples = kinds.KINDS[kind]()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    guard = Defense(model, [Demanding(), *recipes.default()], samples=samples, seed=0)
    updates = cohort(guard.begin_round(model.state_dict()))
    for update in updates.values() if kind == "gpt" else ():
        update["lm_head.weight"] = update["transformer.wte.weight"]
    result = guard.finish_round(updates)
    assert result.aggregated
    assert {verdict.decision for verdict in result.verdicts.values()} == {"accepted"}
    assert same(model.state_dict(), before) and not same(result.weights, before)


@pytest.mark.parametrize("recipe", FOR_IMAGES)
@pytest.mark.parametrize("kind", ["table", "series", "token ids"])
def test_a_recipe_for_images_says_so_at_construction(recipe, kind):
    model, samples = kinds.KINDS[kind]()
    with pytest.raises(ValueError, match="only for images"):
        Defense(model, recipe, samples=samples)


@pytest.mark.parametrize("kind", ["one logit", "flat logit", "one probability", "probabilities", "multi-label"])
def test_outputs_become_logits_that_say_what_the_model_does(kind):
    model, samples = kinds.KINDS[kind]()
    logits, raw = server_of(model, samples).replica.predict(samples), model[:3](samples).detach()
    if kind == "multi-label":
        torch.testing.assert_close(logits, raw)
    elif kind == "probabilities":
        torch.testing.assert_close(logits.softmax(dim=1), raw.softmax(dim=1))
    else:
        torch.testing.assert_close(logits.softmax(dim=1)[:, 1:], raw.sigmoid())


def test_a_next_token_model_is_read_at_the_last_word_before_the_padding():
    model, samples = kinds.KINDS["gpt"]()
    server = server_of(model.eval(), samples, tokenizer=kinds.Tokenizer())
    lengths = samples["attention_mask"].sum(dim=1)
    expected = [model(row[None, :n]).logits[0, -1] for row, n in zip(samples["input_ids"], lengths, strict=True)]
    torch.testing.assert_close(server.replica.predict(server.samples), torch.stack(expected).detach())
    assert server.sequential and server.terms.label(7) == "the word 'w7'"


def test_the_guard_handles_a_vocabulary_of_fifty_thousand():
    model = kinds.Recurrent(50_000)
    guard = Defense(model, [Guard(), Mean()], samples=kinds.ids(), seed=0)
    shapes = []
    guard._server.replica.module.head.register_forward_hook(lambda _, __, output: shapes.append(output.shape[1:]))
    assert guard.finish_round(cohort(guard.begin_round(model.state_dict()), 4)).aggregated
    assert set(shapes) == {(1, 50_000)}


def test_the_head_is_found_when_padding_has_the_largest_id():
    model, samples = kinds.KINDS["gpt"]()
    samples["input_ids"][:, -1], samples["attention_mask"][:, -1] = len(kinds.WORDS) - 1, 0
    assert server_of(model, samples).blueprint.outputs.head == "lm_head"


def test_a_layer_that_does_not_come_last_is_given_every_position():
    class Summing(kinds.Recurrent):
        def forward(self, ids):
            return super().forward(ids).cumsum(dim=1)

    model, samples = Summing(), kinds.ids()
    torch.testing.assert_close(server_of(model, samples).replica.predict(samples), model(samples)[:, -1])


@pytest.mark.parametrize("seed", range(20))
def test_rows_hold_any_parts_exactly(seed):
    torch.manual_seed(seed)
    makers = [torch.randn, lambda shape: torch.randint(2**40, shape), lambda shape: torch.rand(shape) < 0.5]
    shapes = [(5, *torch.randint(1, 4, (int(axes),)).tolist()) for axes in torch.randint(3, (1 + seed % 4,))]
    parts = {f"part{at}": makers[torch.randint(3, ())](shape) for at, shape in enumerate(shapes)}
    inputs = Inputs.of(parts)
    assert same(inputs.parts(inputs.rows(parts)), parts)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("table", {"columns": ["age"]}, "columns has 1 names"),
        ("table", {"columns": "age"}, "list of names"),
        ("table", {"classes": ["no", "yes"]}, "has 3 classes"),
        ("table", {"samples": torch.full((4, 6), torch.nan)}, "NaN"),
        ("table", {"samples": torch.ones(8, 6)}, "blank or repeat"),
        ("table", {"labels": torch.full((kinds.COUNT,), 3)}, "0 to 2"),
        ("table", {"ood": torch.ones(4, 6, dtype=torch.long)}, "form of the samples"),
        ("token ids", {"tokenizer": object()}, "decode"),
        ("token ids", {"samples": torch.arange(80).view(8, 10)}, "no logits for samples"),
        ("bert", {"samples": {"input_ids": [[1, 2]]}}, "return_tensors"),
        ("bert", {"samples": {"input_ids": torch.ones(2, 3).long(), "attention_mask": torch.ones(3, 3)}}, "lengths"),
    ],
)
def test_a_bad_argument_is_named(kind, options, message):
    model, samples = kinds.KINDS[kind]()
    with pytest.raises((ValueError, TypeError), match=message):
        Defense(model, [Guard(), Mean()], **{"samples": samples} | options)


def test_names_fit_one_line_and_an_unknown_token_is_given_by_number():
    terms = Terms(["a\n\x1b[2J" + "x" * 99], {0: "no", 1: "yes"}, kinds.Tokenizer())
    assert terms.column(0).isprintable() and len(terms.column(0)) < 50
    assert (terms.label(1), terms.words([4, 5]), terms.words([99])) == ("class 'yes'", "'w4 w5'", "token 99")
    assert terms.special_ids == {0, 1}


@pytest.mark.parametrize("task", ["imbalanced", "multi-label"])
def test_the_guard_leaves_honest_training_alone(task):
    rows, rule = torch.randn(900, 6), torch.randn(6, 1 if task == "imbalanced" else 4)
    scores = rows @ rule
    targets = (scores > scores.quantile(0.95 if task == "imbalanced" else 0.7, dim=0)).float()
    model = kinds.mlp(rule.shape[1])
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def trained(sent, client):
        model.load_state_dict(sent)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for batch in (100 * client + torch.arange(100)).split(20):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(rows[batch]), targets[batch]).backward()
            optimizer.step()
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def final_loss(recipe):
        guard, weights = Defense(model, recipe, samples=rows[800:], seed=0), start
        for _ in range(25):
            sent = guard.begin_round(weights)
            result = guard.finish_round({client: trained(sent, client) for client in range(8)})
            assert {verdict.decision for verdict in result.verdicts.values()} == {"accepted"}
            weights = result.weights
        model.load_state_dict(weights)
        return nn.functional.binary_cross_entropy_with_logits(model(rows), targets)

    assert final_loss([RobustClip(), Guard(), Mean()]) <= 1.02 * final_loss("fedavg")
