"""`DefendedStrategy` on a grid whose nodes answer at once."""

import io

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from helpers import defense, distance, nudged, same, tiny_model

from fedsieve.core import audit
from fedsieve.flower import DefendedStrategy

NODES = [2**64 - 1 - number for number in range(7)]
BAD = NODES[3]
pytestmark = pytest.mark.usefixtures("inside_a_flower_run")


class Grid:
    """`spoil` gets the bad node's message and honest content, and returns its replies' contents."""

    def __init__(self, spoil=lambda content: [content], order=1):
        self.spoil, self.order = spoil, order

    def get_node_ids(self):
        return NODES

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in sorted(messages, key=lambda message: self.order * message.metadata.dst_node_id):
            node, number = message.metadata.dst_node_id, message.content["config"]["server-round"]
            content = RecordDict({"metrics": MetricRecord({"num-examples": 10, "loss": 0.5})})
            if message.metadata.message_type == "train":
                sent = message.content["arrays"].to_torch_state_dict()
                sent["1.num_batches_tracked"] = sent["1.num_batches_tracked"].long()  # as loading it would
                content["arrays"] = ArrayRecord(nudged(sent, node % 99 + number))
            replies += [Message(own, reply_to=message) for own in (self.spoil(content) if node == BAD else [content])]
        return replies


def run(grid, recipe="fedavg", inner=flower.FedAvg, rounds=1, checkpoint=None, **options):
    torch.manual_seed(0)
    model = tiny_model()
    strategy = DefendedStrategy(inner(), defense(recipe, model, **options), checkpoint=checkpoint)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds)
    return strategy, result, dict(result.arrays.to_torch_state_dict())


def arrays(change):
    def spoil(content):
        if "arrays" in content:
            state = change(dict(content["arrays"].to_torch_state_dict()))
            content["arrays"] = ArrayRecord({k: v if isinstance(v, Array) else Array(v) for k, v in state.items()})
        return [content]

    return spoil


def tensor(change, name="4.weight"):
    return arrays(lambda state: state | {name: change(state[name])})


def metrics(**values):
    def spoil(content):
        content["metrics"] = MetricRecord({name.replace("_", "-"): value for name, value in values.items()})
        return [content]

    return spoil


def raw(data):
    return Array("float32", (3, 144), "numpy.ndarray", data)


def claiming(shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return raw(header.getvalue())


INVALID = {
    "NaN": tensor(lambda t: t.index_fill(0, torch.tensor(0), torch.nan)),
    "inf": tensor(lambda t: t / 0),
    "1e30": tensor(lambda t: t + 1e30),
    "other size": tensor(lambda t: t[:2]),
    "same size": tensor(lambda t: t.T),
    "broadcastable": tensor(lambda t: t[:1]),
    "truncated": tensor(lambda t: raw(Array(t).data[:-9])),
    "no npy": tensor(lambda t: raw(b"PK\x03\x04")),
    "header claims a terabyte": tensor(lambda t: claiming((10**6, 10**6))),
    "oversized": tensor(lambda t: torch.zeros(400_000)),
    "negative variance": tensor(lambda t: -t, "1.running_var"),
    "missing key": arrays(lambda state: dict(list(state.items())[1:])),
    "extra key": arrays(lambda state: state | {"more": torch.zeros(1)}),
    "no arrays": lambda content: [RecordDict({"metrics": content["metrics"]})],
    "no metrics": lambda content: [RecordDict(dict(content.array_records))],
    "no count": metrics(loss=0.5),
    "count 0": metrics(num_examples=0, loss=0.5),
    "count cancels the total": metrics(num_examples=-60, loss=0.5),
    "count NaN": metrics(num_examples=float("nan"), loss=0.5),
    "count a list": metrics(num_examples=[1, 2], loss=0.5),
    "repeated": lambda content: [content] * 11,
    "error": lambda _: [Error(2, "<b>\x1b[31m" + "long" * 9999)],
}


@pytest.mark.parametrize("spoil", INVALID.values(), ids=INVALID)
@pytest.mark.parametrize("recipe", ["fedavg", "median", "trimmed-mean", "krum", "multi-krum", "default"])
def test_a_bad_reply_costs_only_itself(spoil, recipe):
    strategy, result, weights = run(Grid(spoil), recipe)
    verdict = strategy.result.verdicts[BAD]
    assert verdict.decision == "invalid"
    assert verdict.reason.isprintable() and len(verdict.reason) < 400
    assert result.train_metrics_clientapp[1]["fedsieve-invalid"] == 1
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(0.5)
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(0.5)
    _, without, expected = run(Grid(lambda _: []), recipe)
    assert without.train_metrics_clientapp[1]["fedsieve-absent"] == 1
    assert same(weights, expected)


HARMLESS = {
    "keys reversed": arrays(lambda state: dict(reversed(state.items()))),
    "prefixed": arrays(lambda state: {f"module.{name}": value for name, value in state.items()}),
    "another counter": tensor(lambda t: t + 7, "1.num_batches_tracked"),
    "float64": tensor(lambda t: t.double()),
    "extra metric": metrics(num_examples=10, loss=9.0, odd=[1.0, 2.0]),
    "NaN metric": metrics(num_examples=10, loss=float("nan")),
}


@pytest.mark.parametrize("spoil", HARMLESS.values(), ids=HARMLESS)
def test_a_reply_that_is_only_odd_still_counts_in_any_order(spoil):
    _, result, weights = run(Grid(spoil, order=-1))
    assert same(weights, run(Grid())[2])
    assert weights["1.num_batches_tracked"].dtype == torch.int64
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "spoil",
    [
        arrays(lambda state: state | {"1.weight": state["1.bias"], "1.bias": state["1.weight"]}),
        arrays(lambda state: {name: t.half() * 300 if t.is_floating_point() else t for name, t in state.items()}),
        lambda content: metrics(num_examples=10**12)(tensor(lambda t: t + 1)(content)[0]),
        tensor(lambda t: t + 1000, "1.running_mean"),
    ],
    ids=["swapped", "float16 outlier", "outlier with a huge count", "statistics"],
)
def test_under_the_default_no_outlier_takes_the_model(spoil):
    plain, weights = run(Grid(), "default")[2], run(Grid(spoil), "default")[2]
    torch.testing.assert_close(weights, plain, atol=0.02, rtol=0)


def test_no_count_sets_the_mean_loss():
    _, result, _ = run(Grid(metrics(num_examples=10**12, loss=8.5)), "default")
    for found in (result.train_metrics_clientapp, result.evaluate_metrics_clientapp):
        assert found[1]["loss"] == pytest.approx((6 * 0.5 + 2 * 8.5) / 8)


@pytest.mark.parametrize("recipe", ["default", "indicator"])
@pytest.mark.parametrize("left", [0, 1])
def test_with_too_few_replies_the_model_stays_without_any_probe(recipe, left):
    class Failing(Grid):
        def send_and_receive(self, messages, timeout=None):
            messages = list(messages)
            return super().send_and_receive(messages[:left]) + [Message(Error(5), reply_to=m) for m in messages[left:]]

    _, result, weights = run(Failing(), recipe, rounds=3)
    torch.manual_seed(0)
    assert same(weights, tiny_model().state_dict())
    assert result.train_metrics_clientapp[3]["fedsieve-alarms"] == 1


INNER = {
    "FedAvg": flower.FedAvg,
    "FedProx": lambda: flower.FedProx(proximal_mu=0.1),
    "FedAvgM": lambda: flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
    "FedAdam": lambda: flower.FedAdam(eta=0.01),
    "FedYogi": flower.FedYogi,
    "FedAdagrad": lambda: flower.FedAdagrad(eta=0.01),
}


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_with_no_defence_parameters_move_as_under_the_inner_strategy_alone(inner):
    weights = run(Grid(), inner=inner, rounds=3)[2]
    torch.manual_seed(0)
    model = tiny_model()
    alone = inner().start(Grid(), ArrayRecord(model.state_dict()), 3).arrays.to_torch_state_dict()
    assert distance(weights, alone, model) < 1e-3 * distance(weights, model.state_dict(), model)
    assert torch.equal(weights["1.running_var"], run(Grid(), rounds=3)[2]["1.running_var"])


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_a_restarted_server_goes_on_bit_for_bit(inner):
    whole = run(Grid(), "default", inner, 3)[2]
    run(Grid(), "default", inner, 2, "server.state")
    _, result, resumed = run(Grid(), "default", inner, 3, "server.state", seed=None)
    assert same(resumed, whole)
    assert list(result.train_metrics_clientapp) == [3]
    assert same(run(Grid(), "default", inner, 3, "server.state")[2], whole)


def test_a_checkpoint_of_another_strategy_or_recipe_is_refused():
    run(Grid(), checkpoint="server.state")
    with pytest.raises(ValueError, match="not a checkpoint of FedAdam"):
        run(Grid(), inner=flower.FedAdam, checkpoint="server.state")
    with pytest.raises(ValueError, match="another recipe"):
        run(Grid(), "median", checkpoint="server.state")


def test_node_ids_stay_exact_in_the_audit_log(tmp_path):
    run(Grid(), audit="audit.jsonl")
    assert [int(update["client"]) for update in audit.read(tmp_path / "audit.jsonl")[0]["updates"]] == sorted(NODES)


@pytest.mark.parametrize(
    ("inner", "options", "message"),
    [
        (flower.FedMedian, {}, "its own rule"),
        (flower.Krum, {}, "its own rule"),
        (lambda: flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 7), {}, "noise"),
        (flower.FedAdam, {"recipe": "indicator"}, "alters the broadcast"),
        (flower.FedAdam, {"server_lr": 0.5}, "server_lr must be 1"),
        (object, {}, "secure aggregation"),
    ],
)
def test_a_pairing_that_cannot_be_right_is_refused_at_start_up(inner, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(None, inner=inner, **options)
