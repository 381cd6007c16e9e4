"""A folder of image files, with a subfolder for each class, and optionally one above those for each split."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

import numpy as np

from fedsieve.simulation.data import roles, walk
from fedsieve.simulation.data.arrays import Arrays
from fedsieve.simulation.data.decode import decode
from fedsieve.simulation.data.notes import listed, warn

_UNLABELLED = "unlabelled"
_ANNOTATIONS = "val_annotations.txt"  # Tiny-ImageNet's: a file's name and its class begin each line


def read(folder: Path, size: int | None) -> Arrays:
    images, skipped = walk.image_files(folder)
    files = _splits(folder, images)
    used = [path for named in files.values() for path in named]
    unused = sorted({path.parent for path in set(images).difference(used)})
    if unused:
        warn(f"Skipped the images in {listed(unused)}: they have no class, or are in no split that is used.")
    for reason in dict.fromkeys(skipped.values()):
        if paths := [path for path, why in skipped.items() if why == reason and path.name != _ANNOTATIONS]:
            warn(f"Skipped as {reason}: {listed(paths)}.")

    classes = class_names(files["train"].values())
    if len(classes) == 1:
        warn(f"The images in {listed([folder])} have no class folders, so they all get one label.")
    numbers = {name: number for number, name in enumerate(classes)}
    arrays = {"classes": np.array(classes)}
    for (split, named), part in zip(files.items(), np.split(decode(used, size), [len(files["train"])]), strict=False):
        arrays |= {f"x_{split}": part, f"y_{split}": np.array([numbers[name] for name in named.values()])}
    return arrays


def class_names(names: Iterable[str]) -> list[str]:
    """In the order of their labels: alphabetical, or by value if all are numbers."""
    classes = sorted(set(names))
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes


def labelled(root: Path, images: list[Path]) -> dict[Path, str]:
    """Each image's class. Images beside the class folders have none, and count only if there are no others."""
    groups = _subfolders(root, images)
    if splits := [folder.name for folder in groups if roles.exactly(folder.name) not in (None, "train")]:
        raise ValueError(f"{listed(splits)} in {root} is named like a split: move it, or rename it if it is a class")
    inner = {folder: {sub.name for sub in _subfolders(folder, paths)} for folder, paths in groups.items()}
    inner[root] = {folder.name for folder in groups}
    for first, second in combinations([folder for folder in inner if len(inner[folder]) > 1], 2):
        if len(shared := inner[first] & inner[second]) > 1:
            raise ValueError(
                f"{listed([first, second])} both hold the folders {listed(sorted(shared))}, so it is unclear which "
                "are the classes: name splits train and test, and put each class's images straight into its folder"
            )
    named = {path: folder.name for folder, paths in groups.items() for path in paths}
    return named or dict.fromkeys(images, _UNLABELLED)


def _subfolders(root: Path, images: list[Path]) -> dict[Path, list[Path]]:
    """The images under each subfolder that has any."""
    groups, depth = defaultdict(list), len(root.parts)
    for path in images:
        if len(path.parts) > depth + 1:
            groups[path.parts[depth]].append(path)
    return {root / name: paths for name, paths in groups.items()}


def _unwrapped(root: Path, images: list[Path]) -> tuple[Path, list[Path]]:
    """Past the lone folders that unpacking leaves around the classes or splits."""
    place, inside = root, images
    while len(groups := _subfolders(place, inside)) == 1:
        [(place, inside)] = groups.items()
    return (place, inside) if groups else (root, images)


def _splits(root: Path, images: list[Path]) -> dict[str, dict[Path, str]]:
    """The labelled images of the training split, and of the best split to test on if there is one."""
    root, images = _unwrapped(root, images)
    groups = _subfolders(root, images)
    trains = [folder for folder in groups if _is_training_split(folder, groups)]
    if not trains:
        return {"train": labelled(root, images)}
    if len(trains := [folder for folder in trains if roles.exactly(folder.name)] or trains) > 1:
        raise ValueError(f"each of {listed(trains)} could be the training split")
    train = labelled(*_unwrapped(trains[0], groups[trains[0]]))
    for folder in (folder for role in roles.HELD_OUT for folder in groups if roles.within(folder.name) == role):
        if test := _test_split(folder, groups[folder], set(train.values())):
            return {"train": train, "test": test}
    return {"train": train}


def _is_training_split(folder: Path, groups: dict[Path, list[Path]]) -> bool:
    """`train` and `bullet_train` are also names of classes, but those hold no class folders."""
    if roles.within(folder.name) != "train":
        return False
    beside_splits = any(roles.exactly(other.name) in roles.HELD_OUT for other in groups)
    return len(_subfolders(*_unwrapped(folder, groups[folder]))) > 1 or (
        beside_splits and roles.exactly(folder.name) is not None
    )


def _test_split(folder: Path, images: list[Path], classes: set[str]) -> dict[Path, str]:
    """A split's images with their classes; or nothing, if it has no labels."""
    if (folder / _ANNOTATIONS).is_file():
        rows = map(str.split, (folder / _ANNOTATIONS).read_text(encoding="utf-8-sig").splitlines())
        table = {row[0]: row[1] for row in rows if len(row) > 1}
        named = {path: table[path.name] for path in images if path.name in table}
    else:
        named = labelled(*_unwrapped(folder, images))
    found = set(named.values())
    if len(found) == 1 and not found & classes:  # loose images, or all in one folder such as `images`
        return {}
    if unknown := sorted(found - classes):
        raise ValueError(f"{folder} has the classes {listed(unknown)}, which the training split has not")
    return named
