"""Images are read as a viewer shows them, and folders by their roles. Nothing is left out without a word."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from test_sources import LABELS, encoded, holds, load, pixels, write, write_parquet

from fedsieve.simulation.data import decode
from fedsieve.simulation.data.notes import DataWarning

pytestmark = pytest.mark.filterwarnings("ignore::fedsieve.simulation.data.notes.DataWarning")

INK = np.where(np.arange(64).reshape(8, 8) % 3, 0, 255).astype(np.uint8)
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def shown(*files):
    notes = []
    return decode.decode(files, None, 1, tell=notes.append)[..., 0], " ".join(notes)


def drawing(level, mode):
    """One colour everywhere, so that only the transparency holds the picture."""
    image = Image.fromarray(np.dstack([np.full_like(INK, level)] * 3 + [INK]))
    if mode != "P":
        return image.convert(mode)
    image = Image.fromarray(INK // 255)
    image.putpalette([level] * 6)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_nothing_stays_visible(mode):
    images, notes = shown(encoded(drawing(0, mode)), encoded(drawing(255, mode)))
    assert np.array_equal(images, [255 - INK, INK])
    assert "put on black: 'image 1'" in notes


def test_the_alpha_channel_of_arrays_is_shown_too():
    np.savez("data.npz", x_train=np.array([drawing(0, "RGBA")] * 10), y_train=LABELS)
    assert np.array_equal(load("data.npz").train.pixels[0], np.dstack([255 - INK] * 3))
    np.savez("data.npz", x_train=np.concatenate([pixels(8, 8, 3), np.ones((10, 8, 8, 1))], axis=3), y_train=LABELS)
    with pytest.raises(ValueError, match="alpha channel reaches only 1"):
        load("data.npz")


@pytest.mark.parametrize(
    ("top", "dtype", "form"),
    [
        *((top, np.uint16, "PNG") for top in (255, 1023, 4095, 65535)),
        *((top, np.float32, "TIFF") for top in (1, 255, 4095)),
        (4095, np.int32, "TIFF"),
    ],
)
def test_deep_images_share_one_scale_that_fits_their_values(top, dtype, form):
    images, notes = shown(*(encoded((share * top * RAMP).astype(dtype), form) for share in (1, 0.2)))
    assert np.abs(images - [255 * RAMP, 51 * RAMP]).max() <= 1
    assert f"{top} was taken for white" in notes


def deep_colour_png(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.tobytes() for row in np.dstack([values] * 3).astype(">u2"))
    parts = (b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (deep_colour_png(4095 * RAMP), "nearly blank"),
        (encoded((40_000 + 900 * RAMP).astype(np.uint16)), "nearly blank"),
        (encoded((1.1 * RAMP).astype(np.float32), "TIFF"), "nearly blank"),
        (encoded((RAMP - 0.5).astype(np.float32), "TIFF"), "from -0.5 to 0.5"),
        (encoded((RAMP * np.nan).astype(np.float32), "TIFF"), "from nan"),
    ],
    ids=range(5),
)
def test_an_image_that_would_turn_blank_is_refused(file, message):
    with pytest.raises(ValueError, match=message):
        shown(file)


def test_one_image_of_fewer_bits_than_the_others_is_named():
    _, notes = shown(*(encoded((top * RAMP).astype(np.uint16)) for top in (65535, 4095, 65535)))
    assert "nearly blank at 8 bits: 'image 1'" in notes


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.webp"])
def test_a_photo_taken_sideways_has_its_upright_size(name):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(INK[:4]).save(name, exif=exif, lossless=True)
    assert np.array_equal(shown(Path(name))[0][0], np.rot90(INK[:4], -1))


def folders(*paths, count=5):
    for path in paths:
        for at in range(count):
            write(f"set/{path}/{at}.png", encoded(pixels(8, 8)[at]))


def test_every_suffix_that_pillow_reads_counts_and_others_are_named():
    folders("a", "b")
    for suffix, form in (("jfif", "JPEG"), ("TGA", "TGA"), ("pcx", "PCX"), ("heic", "PNG")):
        write(f"set/a/photo.{suffix}", encoded(INK, form))
    with pytest.warns(DataWarning, match=r"photo\.heic"):
        data = load("set")
    assert len(data.train) + len(data.test) == 13


@pytest.mark.parametrize("unlabelled", ["test", "test/images", "extra"])
def test_a_split_without_labels_gives_way_to_one_with_them(unlabelled):
    folders("train/a", "train/b", "valid/b", unlabelled)
    with pytest.warns(DataWarning, match=unlabelled + "'"):
        data = load("set")
    assert (data.classes, len(data.train), data.test.labels.tolist()) == (["a", "b"], 10, [1] * 5)


def test_tiny_imagenets_validation_images_get_their_labels_from_its_table():
    folders("train/n1/images", "train/n2/images", "val/images", "test/images")
    assert (load("set").classes, len(load("set").train)) == (["n1", "n2"], 8)
    write(
        "set/val/val_annotations.txt", "".join(f"{at}.png\tn{2 - at % 2}\t0\t0\t7\t7\r\n" for at in range(5)).encode()
    )
    assert load("set").test.labels.tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("paths", "classes", "tested"),
    [
        (["Training/a", "Training/b", "Testing/a"], ["a", "b"], 5),
        (
            ["x/seg_train/seg_train/a", "x/seg_train/seg_train/b", "x/seg_test/seg_test/a", "x/seg_test/seg_test/b"],
            ["a", "b"],
            10,
        ),
        (["images/a", "images/b"], ["a", "b"], 2),
        (["bus", "train", "test_tube"], ["bus", "test_tube", "train"], 3),
    ],
)
def test_splits_and_wrappers_are_told_from_classes(paths, classes, tested):
    folders(*paths)
    assert (load("set").classes, len(load("set").test)) == (classes, tested)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a", "b", "test"], "named like a split"),
        (["first/a", "first/b", "second/a", "second/b"], "unclear which are the classes"),
        (["a", "b", "later/a", "later/b"], "unclear which are the classes"),
        (["train/a", "train/b", "test/a", "test/unknown"], "'unknown', which the training split has not"),
    ],
)
def test_a_folder_of_unknown_role_is_no_class(paths, message):
    folders(*paths)
    with pytest.raises(ValueError, match=message):
        load("set")


def test_a_validation_split_is_tested_on_where_no_test_split_has_labels():
    images = pixels(8, 8)
    for split in ("train", "validation"):
        write_parquet(f"set/{split}-00000-of-00001.parquet", images)
    assert holds(load("set"), images)
    write_parquet("set/test-00000-of-00001.parquet", 255 - images, labels=[-1] * 10)
    with pytest.warns(DataWarning, match="test-00000"):
        assert holds(load("set"), images)
    np.savez("data.npz", x_train=images, y_train=LABELS, x_val=images, y_val=LABELS)
    assert holds(load("data.npz"), images)
