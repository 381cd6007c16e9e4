"""Cut the embedded data set from Fashion-MNIST (Debian's package dataset-fashion-mnist).

python scripts/cut_fashion_mnist.py /usr/share/datasets/fashion-mnist OUT.npz [--whole]
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def read_split(folder: Path, prefix: str, per_class: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The first `per_class` images of each class, in their original order."""
    pixels = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    marks = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    labels = np.frombuffer(marks, np.uint8, offset=8)
    keep = np.sort(np.concatenate([np.flatnonzero(labels == k)[:per_class] for k in range(len(CLASSES))]))
    return images[keep], labels[keep]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--whole", action="store_true", help="keep every image")
    args = parser.parse_args()
    x_train, y_train = read_split(args.folder, "train", None if args.whole else 1200)
    x_test, y_test = read_split(args.folder, "t10k", None if args.whole else 200)
    np.savez_compressed(args.out, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, classes=CLASSES)
