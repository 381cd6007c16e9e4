"""Reading, splitting and augmenting images."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fedsieve.simulation.data import sources, split
from fedsieve.simulation.data.dataset import Images


def load(arrays, **changes):
    np.savez("data.npz", **{name: array for name, array in (arrays | changes).items() if array is not None})
    return sources.load("data.npz", torch.device("cpu"))


def test_the_embedded_data_set_is_balanced():
    data = sources.load("fashion-mini", torch.device("cpu"))
    assert data.shape == (1, 28, 28)
    assert data.train.labels.bincount().tolist() == [1200] * 10
    assert data.test.labels.bincount().tolist() == [200] * 10


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (lambda x: x / 255, lambda y: y.astype(float)),
        (lambda x: x.astype(np.float32), lambda y: y[:, None]),
        (lambda x: x.transpose(0, 3, 1, 2), lambda y: y.astype(np.uint8)),
        (lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], axis=3), lambda y: y),
    ],
)
def test_arrays_as_people_save_them_give_the_same_data(arrays, images, labels):
    saved = {name: (images if name.startswith("x") else labels)(array) for name, array in arrays.items()}
    plain, other = load(arrays), load(saved)
    assert torch.equal(plain.train.pixels, other.train.pixels)
    assert torch.equal(plain.test.labels, other.test.labels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"y_train": np.zeros(3)}, "400 images, but y_train has 3"),
        ({"y_train": np.full(400, -1)}, "y_train must lie in"),
        ({"y_train": np.eye(4)[np.arange(400) % 4]}, "one whole number"),
        ({"x_test": np.full((80, 16, 16, 3), -1.5)}, r"x_test must lie in \[0, 1\]"),
        ({"x_test": np.zeros((80, 8, 8, 3))}, "differ in size"),
        ({"x_test": np.zeros((80, 768))}, "N x H x W"),
        ({"classes": np.array(["only"])}, "1 names"),
        ({"classes": np.array([{}, {}, {}, {}])}, "pickle"),
    ],
)
def test_bad_arrays_are_named(arrays, changes, message):
    with pytest.raises(ValueError, match=message):
        load(arrays, **changes)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(100, 400), st.integers(1, 100), st.sampled_from([1e-4, 0.01, 0.05, 1.0, 1e4]), st.integers(0, 99))
def test_shards_are_disjoint_whole_and_never_empty(count, clients, alpha, seed):
    shards = split.dirichlet(torch.arange(count) % 10, clients, alpha, seed)
    assert len(shards) == clients
    assert min(map(len, shards)) >= 1
    assert sorted(torch.cat(shards).tolist()) == list(range(count))


def test_a_low_alpha_skews_and_too_many_clients_are_refused():
    def dominance(alpha):
        return np.mean([labels[s].bincount().max() / len(s) for s in split.dirichlet(labels, 20, alpha, 0)])

    labels = torch.arange(10_000) % 10
    assert dominance(1e4) < 0.15 < 0.6 < dominance(0.05)
    with pytest.raises(ValueError, match="only 5 training images"):
        split.dirichlet(labels[:5], 6, 1.0, 0)


def test_each_augmented_image_is_a_window_of_its_padded_self_or_the_mirror_image():
    images = Images(torch.randint(1, 255, (40, 8, 16, 3), dtype=torch.uint8), torch.zeros(40))
    changed, seen = images.augmented("crop-flip", torch.Generator().manual_seed(0)), set()
    for before, after in zip(functional.pad(images.pixels, (0, 0, 1, 1, 1, 1)), changed.pixels, strict=True):
        windows = {(top, left): before[top : top + 8, left : left + 16] for top in range(3) for left in range(3)}
        matches = [(at, flip) for at, w in windows.items() for flip in ([], [1]) if torch.equal(w.flip(flip), after)]
        assert len(matches) == 1
        seen.add(str(matches))
    assert len(seen) > 12
