"""Judging a round from checkpoint files, with the defence's state kept in a file between calls."""

import hashlib
import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor, nn

from fedsieve import checkpoints
from fedsieve.checkpoints import fingerprints, formats, pretrained
from fedsieve.checkpoints.listing import Listing, Skipped
from fedsieve.core import audit, gate, storage
from fedsieve.core.inputs import Samples
from fedsieve.core.layout import unwrapped
from fedsieve.core.stage import Stage
from fedsieve.core.uploads import Completed
from fedsieve.core.verdict import RoundResult
from fedsieve.defense import Defense
from fedsieve.simulation import catalog

_ROUNDS_KEPT = 100
_FLAGGED = ("repaired", "rejected", "invalid")


@dataclass
class Remarks:
    """What this call chose or passed over while it read its files."""

    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def skip(self, path: Path, reason: str) -> None:
        self.skipped.append(Skipped(path, reason))

    def added_to(self, findings: dict[str, Any]) -> dict[str, Any]:
        """A round is not clean while a client may have gone unjudged."""
        notes, status = [*findings["notes"], *self.notes], findings["status"]
        if doubts := sum(entry.maybe_client for entry in self.skipped):
            notes.append(f"{doubts} of the skipped files may be a client's: convert them, or move them away.")
            status = "inconclusive" if status == "clean" else status
        skipped = [{**vars(entry), "path": str(entry.path)} for entry in self.skipped]
        return {**findings, "status": status, "notes": notes, "skipped": skipped}


def build_model(name: str, samples: Samples | None, classes: int | None) -> nn.Module:
    """From an import path to a module or to a function of no arguments, or from one of the simulator's models."""
    make = catalog.MODELS.load(catalog.MODELS.check(name))
    if isinstance(make, nn.Module):
        return make
    parameters = inspect.signature(make).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not needed:
        model = make()
    elif len(needed) == 2 and isinstance(samples, Tensor) and classes:
        model = make(tuple(samples.shape[1:]), classes)
    else:
        raise ValueError(
            f"{name} must take no arguments; or one sample's shape and the classes, given the samples and --classes."
        )
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


@dataclass(frozen=True)
class Places:
    """The server's own files."""

    broadcast: Path
    state: Path
    audit: Path | None = None
    out: Path | None = None
    next: Path | None = None

    def check(self, clients: Mapping[str, Path]) -> None:
        """Refuse to write over anything that this call reads, or to write one file twice."""
        written = {f"--{name}": path for name, path in vars(self).items() if path and name != "broadcast"}
        read = {"the broadcast": self.broadcast} | {f"client {name!r}": path for name, path in clients.items()}
        for option, path in written.items():
            for whose, source in read.items():
                if _within(path, source):
                    raise ValueError(f"{option} {path} belongs to {whose}, and must not be overwritten.")
        for (first, path), (second, other) in combinations(written.items(), 2):
            if _within(path, other) and (first, second) != ("--out", "--next"):
                raise ValueError(f"{first} and {second} both name {path}.")
        for path in filter(None, (self.out, self.next)):
            checkpoints.check_writable(path)


def _within(path: Path, place: Path) -> bool:
    """Whether writing `path` would change this file, or this `save_pretrained` folder."""
    if place.is_dir():
        return any(_within(path, file) for file in place.iterdir() if pretrained.is_part(file))
    if not (path.exists() and place.exists()):
        return path.resolve() == place.resolve()
    return path.samefile(place)


class Scanner:
    """A defence that lives in a state file. Hold `lock` while using it. Only `commit` writes."""

    def __init__(self, model: nn.Module, defense: Defense, places: Places, remarks: Remarks) -> None:
        self._model = model
        self._defense = defense
        self._places = places
        self._remarks = remarks
        self._stored: dict[str, Any] = {"writer": secrets.token_hex(8), "rounds": [], "written": {}}
        self._result: RoundResult | None = None
        self.plants = any(type(stage).prepare is not Stage.prepare for stage in defense.stages)
        places.state.parent.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(places.state.with_name(f".{places.state.name}.lock"))

    def clients(self, paths: Sequence[Path]) -> dict[str, Path]:
        """Load the state, and find the checkpoints that are not the server's own."""
        places, known = self._places, {self._places.broadcast: "the broadcast"}
        if places.state.is_file() and storage.holds_state(places.state):
            self._load()
            known[places.state] = "the defence's state"
        for path, digest in ((Path(name), digest) for name, digest in self._stored["written"].items()):
            if path.is_file() and fingerprints.of_file(path) == digest:
                known.setdefault(path, "written by an earlier scan")
        listing = Listing(paths, known)
        places.check(clients := listing.clients())
        if places.state.exists() and places.state not in known:
            self._load()  # which says what is wrong with it
        if paths and not clients:
            raise ValueError(f"{' and '.join(map(str, paths))} holds no checkpoint: {', '.join(checkpoints.SUFFIXES)}.")
        own = {path.resolve() for path in (Path(self.lock.lock_file), places.audit) if path}
        self._remarks.skipped += [entry for entry in listing.skipped if entry.path.resolve() not in own]
        return clients

    def _load(self) -> None:
        stored = storage.load_tree(self._places.state, self._defense.layout.device)
        self._defense.load_state_dict(stored, self._places.state)
        self._stored |= stored.get("scan", {})
        if "digest" in self._stored and not self._stored["rounds"]:  # earlier releases kept only this of a round
            digest, number = self._stored["digest"], self._stored["findings"]["round"]
            self._stored["rounds"] = [fingerprints.of_round(number, digest[:64], re.findall(":([0-9a-f]{64})", digest))]

    def broadcast(self) -> Mapping[str, Tensor]:
        """The weights in the server's own checkpoint: the whole model, or the part of it that travels."""
        path = self._places.broadcast
        try:
            weights = (source := checkpoints.CheckpointFiles(self._model, {0: path}))[0]
        except ValueError as error:
            raise ValueError(f"Cannot use {path}: {error}.") from error
        weights = weights.adapter if isinstance(weights, Completed) else weights
        try:
            layout = gate.layout_of(self._defense.layout, weights, ())
        except ValueError as error:
            raise ValueError(f"{path} does not fit the model: {error}.") from None
        self._remarks.notes += [f"The broadcast: {note}" for note in source.notes.values()]
        if layout.partial:
            part = "an adapter" if source.adapters else f"a part of the model, of {len(layout.slots)} tensors"
            self._remarks.notes.append(f"The broadcast is {part}, so the other weights are those of --model.")
        return weights

    def judge(
        self, sent: Mapping[str, Tensor], clients: dict[str, Path]
    ) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        """The findings as JSON values, and the next global weights."""
        updates = checkpoints.CheckpointFiles(self._model, clients, base=sent)
        broadcast, digests = self._digest(sent), {name: updates.digest(name) for name in updates}
        # A round that is scanned twice must not count twice in the defence's history.
        digest = broadcast + "".join(f"{name}:{digests[name]}" for name in updates)
        if self._stored.get("digest") == digest:
            return self._stored["findings"], {**sent, **self._stored["weights"]}
        again = self._rewind(broadcast, list(digests.values()))
        before = {"defense": self._defense.state_dict(), "prepared": self._stored.get("prepared")}
        if not self.plants:
            self._defense.begin_round(sent)
        elif before["prepared"] != broadcast:
            note = "This recipe judges by a probe, and none was planted in this broadcast: make it with --next."
            return {"status": "inconclusive", "round": None, "notes": [note], "alarms": [], "verdicts": []}, sent
        self._result = result = self._defense.finish_round(updates)
        findings = self._findings(result)
        findings["notes"] = [*result.notes, *(f"Client {name!r}: {note}" for name, note in updates.notes.items())]
        if again:
            findings["notes"].append(f"Round {result.round} was scanned before, with other files. This replaces it.")
        valid = [digests[str(name)] for name, verdict in result.verdicts.items() if verdict.decision != "invalid"]
        rounds = [*self._stored["rounds"], fingerprints.of_round(result.round, broadcast, valid)][-_ROUNDS_KEPT:]
        self._stored.pop("prepared", None)
        slots = {key: self._defense.layout.by_name[name] for name, key in unwrapped(result.weights).items()}
        moved = {key: tensor for key, tensor in result.weights.items() if not slots[key].frozen}
        self._stored |= {"digest": digest, "findings": findings, "weights": moved}
        self._stored |= {"before": before, "rounds": rounds}
        return findings, result.weights

    def _rewind(self, broadcast: str, digests: list[str]) -> bool:
        """If this is the last round with a file added, changed or removed, go back to before it."""
        rounds = self._stored["rounds"]
        for earlier in reversed(rounds):
            last = earlier is rounds[-1] and "before" in self._stored
            if not fingerprints.is_repeated(earlier, broadcast, digests, last):
                continue
            if not last:
                raise ValueError(
                    f"These files were judged as round {earlier['round']}, which {self._places.state} can no longer "
                    "take back. To judge them again without counting them twice, name another --state."
                )
            self._defense.load_state_dict(self._stored["before"]["defense"], self._places.state)
            self._stored |= {"prepared": self._stored["before"]["prepared"], "rounds": rounds[:-1]}
            return True
        return False

    def _findings(self, result: RoundResult) -> dict[str, Any]:
        *verdicts, summary = audit.lines(result, terms=self._defense.terms)
        judged = result.aggregated or len(verdicts) >= self._defense.min_updates
        flagged = any(v["decision"] in (_FLAGGED if judged else ("invalid",)) for v in verdicts)
        status = "flagged" if flagged else "clean" if judged and not result.calibrating else "inconclusive"
        return {"status": status, **summary, "verdicts": verdicts}

    def prepare(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Open the next round, and return what to broadcast in it."""
        sent = self._defense.begin_round(weights)
        self._stored["prepared"] = self._digest(sent)
        return sent

    def commit(self, outputs: Mapping[Path, Mapping[str, Tensor]]) -> None:
        """Write the checkpoints, the audit log and the state. None changes until all have proved writable."""
        log = self._places.audit
        written = {name: digest for name, digest in self._stored["written"].items() if Path(name).exists()}
        with storage.replacing(self._places.state) as state:
            with ExitStack() as drafts:
                for path, weights in outputs.items():
                    draft = drafts.enter_context(storage.replacing(path))
                    draft.write_bytes(formats.encode(path, weights))
                    written[str(path.parent.resolve() / path.name)] = fingerprints.of_file(draft)
                storage.save_tree(state, {**self._defense.state_dict(), "scan": self._stored | {"written": written}})
                if log:
                    audit.append(log, None)
            if log:
                audit.append(log, self._result, writer=self._stored["writer"], terms=self._defense.terms)

    def _digest(self, weights: Mapping[str, Tensor]) -> str:
        vector = self._defense.layout.part(weights, frozen=()).flatten(weights)
        return hashlib.sha256(vector.cpu().numpy().data).hexdigest()
