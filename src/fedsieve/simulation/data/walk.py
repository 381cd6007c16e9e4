"""Finding the image files in a folder."""

from pathlib import Path

from fedsieve.simulation.data import decode
from fedsieve.simulation.data.notes import listed


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX"))


def image_files(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    """The images at any depth, in order; and all else, each with the reason why it is left out."""
    images: list[Path] = []
    skipped: dict[Path, str] = {}

    def visit(place: Path, above: tuple[Path, ...]) -> None:
        for path in sorted(place.iterdir()):
            if is_hidden(path):
                skipped[path] = "hidden"
            elif not path.is_dir():
                if path.suffix.lower() in decode.suffixes():
                    images.append(path)
                else:
                    skipped[path] = "not a kind of image that Pillow reads"
            elif path.resolve() in above:
                skipped[path] = "a link to a folder above it"
            else:
                visit(path, (*above, path.resolve()))

    visit(folder, (folder.resolve(),))
    if not images:
        others = f", only {listed([path.name for path in skipped])}" if skipped else ""
        raise ValueError(f"there are no image files in {folder}{others}")
    return images, skipped
