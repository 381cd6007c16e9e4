"""Checkpoints as a round's updates."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsieve.checkpoints import fingerprints, nests, pretrained
from fedsieve.checkpoints.limits import Limits
from fedsieve.checkpoints.names import Names
from fedsieve.core.verdict import ClientId

log = logging.getLogger("fedsieve")


class CheckpointFiles(Mapping[ClientId, Mapping[str, Tensor]]):
    """Updates that stay on disk, for `finish_round`. A file that cannot be read makes its client invalid.

    Args:
        paths: Each client's file, or its `save_pretrained` folder.
        base: The broadcast. A whole one completes an adapter file; without it, the model's frozen tensors do.

    Attributes:
        notes: For each client read so far whose file left a choice, what was chosen. It is also logged.
        adapters: The clients read so far whose files held only an adapter.
    """

    def __init__(
        self, model: nn.Module, paths: Mapping[Any, str | PathLike[str]], base: Mapping[str, Tensor] | None = None
    ) -> None:
        self.notes: dict[ClientId, str] = {}
        self.adapters: set[ClientId] = set()
        self._names = Names(model, base)
        self._limits = Limits(self._names.layout.values, len(self._names.layout.by_name))
        self._paths = {client: Path(path) for client, path in paths.items()}

    def __getitem__(self, client: ClientId) -> Mapping[str, Tensor]:
        def tell(note: str) -> None:
            if client not in self.notes:
                log.warning("Client %r: %s", client, note)
            self.notes[client] = note

        def fitted(nest: Any) -> Mapping[str, Tensor] | None:
            if self._names.is_adapter(nest):
                self.adapters.add(client)
            return self._names.fitted(nest)

        path = self._paths[client]
        with _as_value_errors():
            return self._names.restored(nests.weights(pretrained.load(path, self._limits), fitted, tell))

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def digest(self, client: ClientId) -> str:
        """A fingerprint of a client's files. Those that are absent, unreadable or too large have none."""
        try:
            parts = pretrained.parts(self._paths[client])
            self._limits.check(sum(part.stat().st_size for part in parts), "the files have")
            return "".join(fingerprints.of_file(part) for part in parts if part.is_file())
        except (ValueError, OSError):
            return ""


def read(path: Path, limits: Limits) -> Mapping[str, Tensor]:
    """The state dict in a checkpoint, under its saved names. Any fault raises ValueError.

    With no model to fit, it is the one under a usual name, or else the largest.
    """
    with _as_value_errors():
        return nests.weights(pretrained.load(path, limits), lambda _: None, log.warning)


@contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except PermissionError as error:
        raise ValueError("there is no permission to read the file") from error
    except Exception as error:  # each format's reader has errors of its own
        raise ValueError(f"the file is damaged ({type(error).__name__})") from error
