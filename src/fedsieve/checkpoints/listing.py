"""Telling the clients' checkpoints from the other files in a round's folder."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedsieve.checkpoints import formats, pretrained
from fedsieve.core import storage

_NO_WEIGHTS = re.compile(
    r".*\.(txt|md|rst|log|out|err|jsonl?|csv|tsv|ya?ml|toml|ini|cfg|html|pdf|png|jpe?g|svg|py|pyc|sh|ipynb|lock|md5|sha\w+)"
    r"|\.ds_store|\.git\w*|thumbs\.db|.*tfevents.*|readme|license|_?(success|done)",
    re.IGNORECASE,
)
_TRAINER_FILES = re.compile(r"training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth")


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str
    maybe_client: bool = False


class Listing:
    """The checkpoints among some files and folders, and all that was passed over.

    Args:
        known: The server's own files and folders, each with what it is.
    """

    def __init__(self, paths: Iterable[Path], known: Mapping[Path, str]) -> None:
        self.skipped: list[Skipped] = []
        self._found: list[Path] = []
        self._known = {path.resolve(): what for path, what in known.items()}
        self._seen: dict[Path, Path] = {}
        for path in paths:
            if not path.exists():
                raise ValueError(f"There is no file or folder {path}.")
            self._visit(path, named=True)

    def clients(self) -> dict[str, Path]:
        """Each checkpoint by its client's name: its file's stem or folder's name, or its path if those repeat."""
        by_name = {_client_name(path): path for path in self._found}
        return by_name if len(by_name) == len(self._found) else {str(path): path for path in self._found}

    def _visit(self, path: Path, named: bool = False) -> None:
        if (real := path.resolve()) in self._known:
            self.skipped.append(Skipped(path, self._known[real]))
        elif real in self._seen:
            if path != self._seen[real]:
                self.skipped.append(Skipped(path, f"the same as {self._seen[real]}"))
        elif not named and path.name.startswith((".", "__MACOSX")):
            self._pass_over(path, "hidden")
        else:
            self._seen[real] = path
            if path.is_dir():
                self._enter(path)
            elif named or _is_checkpoint(path):
                self._found.append(path)
            else:
                self._pass_over(path, "not a checkpoint in a format that can be read")

    def _enter(self, folder: Path) -> None:
        inside = sorted(folder.iterdir())
        if not inside:
            self.skipped.append(Skipped(folder, "an empty folder"))
        if not self._is_one_client(folder, inside):
            for path in inside:
                self._visit(path)
            return
        self._found.append(folder)
        try:
            weights = pretrained.parts(folder)
        except ValueError:  # reading it will say why
            return
        for path in (path for path in inside if path not in weights):
            if _TRAINER_FILES.fullmatch(path.name):
                self.skipped.append(Skipped(path, "a trainer's state"))
            else:
                self._pass_over(path, "beside its folder's weights")

    def _is_one_client(self, folder: Path, inside: list[Path]) -> bool:
        """A `save_pretrained` folder, unless other checkpoints show that it is a whole round's."""
        if not pretrained.is_saved(folder):
            return False
        own = [p for p in inside if pretrained.is_part(p)]
        others = (p for p in inside if p not in own and not _TRAINER_FILES.fullmatch(p.name) and p.name[0] != ".")
        return not any(p.resolve() in self._known for p in own) and not any(map(_is_checkpoint, others))

    def _pass_over(self, path: Path, reason: str) -> None:
        if path.is_dir():
            maybe = any(_is_checkpoint(file) for file in path.rglob("*") if not file.name.startswith("._"))
        elif path.suffix == ".state" and path.is_file() and storage.holds_state(path):
            reason, maybe = "a defence's state", False
        else:
            maybe = not path.name.startswith("._") and (_is_checkpoint(path) or not _NO_WEIGHTS.fullmatch(path.name))
        self.skipped.append(Skipped(path, reason, maybe))


def _is_checkpoint(path: Path) -> bool:
    """By its name, so that a damaged one is reported; or else by its content."""
    if path.name.lower().endswith(formats.SUFFIXES):
        return not path.is_dir()
    try:
        return path.is_file() and formats.kind(path) not in (None, "zip") and not storage.holds_state(path)
    except PermissionError:
        return False


def _client_name(path: Path) -> str:
    if path.is_dir():
        return path.absolute().name
    suffix = next((suffix for suffix in formats.SUFFIXES if path.name.lower().endswith(suffix)), path.suffix)
    return path.name[: len(path.name) - len(suffix)]
