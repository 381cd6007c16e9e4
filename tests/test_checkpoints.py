"""Checkpoints and uploads as people's own libraries make them."""

import argparse
import codecs
import collections
import datetime
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import cohort, defense, nudged, play, same, tiny_model
from test_scan import Calls, adapted_model, save_adapter, save_pretrained
from torch import nn

from fedsieve import checkpoints


@pytest.fixture
def state():
    return nudged(tiny_model().state_dict(), 0)


def read(path="a.pt", model=None):
    found = checkpoints.CheckpointFiles(model or tiny_model(), {0: path})[0]
    return dict(sorted(found.items()))


def reads_as(state, path="a.pt", model=None):
    return same(read(path, model), dict(sorted(state.items())))


def reason(path="a.pt", model=None):
    model = model or tiny_model()
    guard = defense("fedavg", model)
    guard.begin_round(model.state_dict())
    verdict = guard.finish_round(checkpoints.CheckpointFiles(model, {0: path})).verdicts[0]
    assert verdict.decision == "invalid"
    return verdict.reason


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def arrays_of(state):
    return [tensor.numpy() for tensor in state.values()]


FORMS = {
    "arrays": lambda state: dict(zip(state, arrays_of(state), strict=True)),
    "big-endian arrays": lambda state: {k: t.numpy().astype(">f8") for k, t in state.items()},
    "list of arrays": arrays_of,
    "tuple of tensors": lambda state: tuple(state.values()),
    "numbered": lambda state: dict(sorted((str(at), array) for at, array in enumerate(arrays_of(state)))),
    "prefix": lambda state: prefixed("_module.", state),
}


@pytest.mark.parametrize("name", ["fedavg", "median"])
@pytest.mark.parametrize("form", FORMS)
def test_uploads_in_other_forms_give_the_same_aggregate(form, name):
    model = tiny_model()
    result = play(name, model, lambda updates: {client: FORMS[form](state) for client, state in updates.items()})
    assert same(result.weights, play(name, model).weights)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: arrays_of(state)[1:], ["list of 8", "has 9"]),
        (lambda state: {name.replace("4.", "fc."): t for name, t in state.items()}, ["'4.weight'", "'fc.weight'"]),
        (lambda state: dict(list(state.items())[:-1]), ["lacks '4.bias'", "has '0.weight'"]),
        (lambda state: state | {"0.bias": np.array(["a"] * 4)}, ["'0.bias' is a ndarray"]),
        (lambda state: state | {"1.running_var": -state["1.running_var"]}, ["a difference sent in place of a model"]),
    ],
)
def test_an_upload_that_does_not_fit_is_told_why(change, words):
    verdict = play("fedavg", tiny_model(), lambda updates: {0: change(updates["client-0"])}).verdicts[0]
    assert [word for word in words if word not in verdict.reason] == []


def test_what_training_scripts_save_beside_the_weights_does_no_harm(state):
    optimizer = torch.optim.Adam((model := tiny_model()).parameters())
    model(torch.zeros(2, 1, 8, 8)).sum().backward()
    optimizer.step()
    shape = (3, 32, 32)
    extras = {
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6]).state_dict(),
        "best": np.float64(0.9),
        "random": [np.random.RandomState(0).get_state(), torch.get_rng_state()],
        "args": argparse.Namespace(data=Path("data"), shape=shape, weights=torch.ones(3), device=torch.device("cpu")),
        "shapes": [shape, shape, (shape, shape), {1, 2}, range(3), b"", b"\xff"],
        "dtype": torch.bfloat16,
        "history": collections.defaultdict(list, loss=collections.deque([1.0, 0.5])),
        "saved": (datetime.datetime(2020, 1, 1), torch.__version__),
    }
    torch.save({**extras, "net": state}, "a.pt")
    safe = torch.serialization.get_safe_globals()
    assert reads_as(state)
    assert set(torch.serialization.get_safe_globals()) == set(safe)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model_weights": state, "epoch": torch.tensor(3)},
        lambda state: {"run": {"student": prefixed("_module.", state)}},
        lambda state: {"state_dict": prefixed("model._orig_mod.", state)},
        lambda state: {"model": {"depth": 3}, "weights": state},
        lambda state: {"net": state, "best": {name: tensor.clone() for name, tensor in state.items()}},
        lambda state: (state, 3),
        lambda state: list(state.values()),
    ],
)
def test_the_weights_are_found_under_any_name(state, wrap):
    torch.save(wrap(state), "a.pt")
    assert reads_as(state)


def test_of_several_models_none_is_chosen_in_silence(state, caplog):
    torch.save({"ema": nudged(state, 1), "net": state}, "a.pt")
    assert "'ema' and 'net'" in reason()
    torch.save({"ema": nudged(state, 1), "model": state}, "a.pt")
    assert reads_as(state)
    assert "under 'model' were read, and not those under 'ema'" in caplog.text
    torch.save({"ema": state, "model": state | {"more": torch.ones(1)}}, "a.pt")
    assert "'more'" in reason()


def test_positional_arrays_are_taken_in_the_order_of_their_numbers():
    model = nn.Sequential(*tiny_model(), nn.BatchNorm1d(3))
    np.savez("a.npz", *arrays_of(state := nudged(model.state_dict(), 0)))
    assert reads_as(state, "a.npz", model)


@pytest.mark.parametrize("written", [".safetensors", ".npz", ".pt"])
@pytest.mark.parametrize("name", ["b.safetensors", "b.npz", "b.pth.tar", "b"])
def test_the_content_tells_the_format(state, written, name):
    checkpoints.write(Path("a" + written), state)
    assert reads_as(state, Path("a" + written).rename(name))


@pytest.mark.parametrize("shards", [1, 3])
def test_a_pretrained_folder_is_read_with_its_tied_weights(shards):
    model = nn.Sequential(*tiny_model(), nn.Linear(3, 3), nn.Linear(3, 3))
    model[6].weight = model[5].weight
    state = model.state_dict()
    save_pretrained("site", {name: tensor for name, tensor in state.items() if name != "5.weight"}, shards)
    assert reads_as(state, "site", model)


@pytest.mark.parametrize(("shard", "words"), [("../a.safetensors", "outside its folder"), ("gone", "is missing")])
def test_an_index_reaches_only_its_own_shards(state, shard, words):
    safetensors.torch.save_file(state, "a.safetensors")
    save_pretrained("site", state, 2)
    Path("site/model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, shard)}))
    assert words in reason("site")


def test_the_size_limit_holds_for_all_shards_together():
    save_pretrained("site", {name: torch.zeros(150_000) for name in "abc"}, 3)
    assert "the shards have" in reason("site")


def test_an_adapter_file_is_completed_from_the_frozen_weights_only():
    model = adapted_model()
    update = cohort(model.state_dict())["client-0"]
    save_adapter("site", update)
    assert reads_as(model.state_dict() | {k: t for k, t in update.items() if ".default" in k}, "site", model)
    save_adapter("site", {name: tensor for name, tensor in update.items() if "lora_B" not in name})
    assert "lacks 'base_model.model.fc.lora_B.default.weight'" in reason("site", model)


def doubled(times):
    return Calls(codecs.encode, (doubled(times - 1), "hex")) if times else b"a"


def shared_lists():
    tangle = []
    for _ in range(60):
        tangle = [tangle, tangle]
    return tangle


ENDLESS = torch.zeros(1).expand(10**6, 2)


@pytest.mark.parametrize(
    "hostile",
    [
        Calls(collections.Counter, (ENDLESS,)),
        Calls(collections.OrderedDict, (ENDLESS,)),
        Calls(set, (ENDLESS,)),
        Calls(collections.OrderedDict, (), ENDLESS),
        Calls(torch.UntypedStorage, (1 << 20,)),
        doubled(20),
        shared_lists(),
    ],
    ids=range(7),
)
def test_the_allowed_objects_cannot_be_made_to_fill_the_memory(state, hostile):
    torch.save({"model": state, "extra": hostile}, "a.pt")
    assert "that no checkpoint does" in reason() or "tangled" in reason()


def test_an_extra_is_not_built(state):
    torch.save({"model": state, "extra": Calls(np.ndarray, ((1 << 60,),))}, "a.pt")
    assert reads_as(state)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"_use_new_zipfile_serialization": False}, "before PyTorch 1.6"), ({"pickle_protocol": 4}, "pickle_protocol")],
)
def test_a_format_that_cannot_be_screened_is_refused_with_advice(state, options, words):
    torch.save(state, "a.pt", **options)
    assert words in reason()
