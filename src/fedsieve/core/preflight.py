"""Trying at construction what a recipe will do with the model, so that no round fails or is blind."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fedsieve.core import pace, seeds
from fedsieve.core.front import SharedFront
from fedsieve.core.layout import TABLES, Slot, unwrapped
from fedsieve.core.problems import Problems
from fedsieve.core.replica import Replica
from fedsieve.core.server import Server
from fedsieve.core.stage import Need

_NUDGE = 0.1  # of each tensor's own size
_BATCHES = (1, 5)  # the server's own checks ran 2
_USE_AUTOGRAD = "Pass use_reentrant=False to any checkpointing, and freeze by requires_grad_(False), not by no_grad."
_ADVICE = {
    Need.OUTPUTS: "It must take any number of images or other samples, and give a row of logits for each.",
    Need.INPUT_GRADIENTS: _USE_AUTOGRAD,
    Need.WEIGHT_GRADIENTS: _USE_AUTOGRAD,
    Need.OUTPUT_LAYER: _USE_AUTOGRAD,
    Need.BATCH_STATISTICS: "Pass it without hooks or wrappers that only the clients' training needs.",
    Need.TRAINING: "It must give logits in training mode too. Pass it without wrappers that only clients need.",
}


def check(server: Server, needs: Collection[Need]) -> None:
    """Raise ValueError with every need that the model does not meet. Sets how the server's copy is run."""
    if not needs or server.held is None:
        return
    problems = Problems()
    with seeds.seeded_globals(server.layout.device, "preflight"), torch.enable_grad():
        flight = _Flight(server, server.held)
        flight.attempt(Need.OUTPUTS)
        flight.choose_mode()
        if not flight.passes(needs):  # some models fail in the faster memory layout, and only on the way back
            server.blueprint.module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            server.rebuild()
            for need in (need for need in Need if need in needs):
                with problems:
                    flight.attempt(need)
        flight.choose_sharing()
        server.bfloat16 = pace.has_bfloat16(server.layout.device) and flight.runs_in_bfloat16()
        server.replica.load(flight.start)
    problems.raise_any()


class _Flight:
    """The trials. They run on nudged weights, as a layer that starts at zero would hide what lies before it."""

    def __init__(self, server: Server, rows: Tensor) -> None:
        self._server = server
        self._rows = rows[torch.arange(max(_BATCHES)) % len(rows)]
        self._slots = server.layout.trainable
        self.start = self._model.weights()
        self._weights = self._nudged(self.start, self._slots)
        self._trials: dict[Need, Callable[[Tensor], object]] = {
            Need.OUTPUTS: self._outputs,
            Need.INPUT_GRADIENTS: self._input_gradients,
            Need.WEIGHT_GRADIENTS: self._weight_gradients,
            Need.OUTPUT_LAYER: lambda _: server.output_layer(self._weights),
            Need.BATCH_STATISTICS: self._batch_statistics,
            Need.TRAINING: self._training,
        }

    @property
    def _model(self) -> Replica:
        return self._server.replica

    def attempt(self, need: Need) -> None:
        try:
            for size in _BATCHES:
                self._model.load(self._weights)
                self._trials[need](self._rows[:size].clone())
        except Exception as error:
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:200] or type(error).__name__
            raise ValueError(f"The recipe needs the model to {need.value}, but: {cause}. {_ADVICE[need]}") from error

    def passes(self, needs: Collection[Need]) -> bool:
        with suppress(ValueError):
            for need in needs:
                self.attempt(need)
            return True
        return False

    def choose_mode(self) -> None:
        """Find a way to run the copy in which loaded weights act as they do in the model itself."""
        expected, again = self._as_users_run_it(self._weights, 2)
        (before,) = self._as_users_run_it(self.start, 1)
        if not (change := (expected - before).norm()) > 0:
            raise ValueError(
                "Other weights leave the model's outputs as they were, or make them NaN, so no update could be "
                "judged. Its forward pass must use the trainable tensors of its state dict, and no copy of them."
            )
        for calls_eval in (False, True):
            self._server.rebuild(calls_eval=calls_eval)
            with suppress(Exception):  # a model may need what its own eval() prepares
                self._model.load(self.start).predict(self._rows)
                error = self._centred(self._model.load(self._weights).predict(self._rows)) - expected
                if error.norm() <= 0.1 * change + 3 * (again - expected).norm() + 1e-4 * expected.norm():
                    return
        raise ValueError(
            "The model's outputs do not follow the weights that are copied into it. "
            "Let its forward pass read its parameters each time, and keep nothing that was computed from them."
        )

    def choose_sharing(self) -> None:
        """Share the frozen front unless some of the pass is hidden from a recording, as compiled code is."""
        blueprint = self._server.blueprint
        shares = bool(blueprint.still) and not blueprint.calls_eval and not blueprint.folds
        self._server.rebuild(shares_front=shares and self._replays())

    @torch.no_grad()
    def _replays(self) -> bool:
        model = Replica(replace(self._server.blueprint, shares_front=True))
        front, other = SharedFront(model, self._rows), self._nudged(self._weights, self._slots)
        other[self._server.layout.buffers] += _NUDGE
        with suppress(Exception):  # some kinds of tensor have no memory to be known by
            front(self._weights)
            return torch.allclose(front(other), model.predict(self._rows), atol=1e-6)
        return False

    def _as_users_run_it(self, weights: Tensor, times: int) -> list[Tensor]:
        """The outputs of a new copy, which has had no chance to keep anything of other weights."""
        layout, model = self._server.layout, Replica(replace(self._server.blueprint, calls_eval=True))
        model.module.train()
        keys = unwrapped(model.module.state_dict())
        state = {keys[slot.source]: view for slot, view in zip(layout.moving, layout.views(weights), strict=True)}
        model.module.load_state_dict(state, strict=False)
        model.module.eval()
        return [self._centred(model.predict(self._rows)) for _ in range(times)]

    @staticmethod
    def _centred(logits: Tensor) -> Tensor:
        return (logits - logits.mean(dim=1, keepdim=True)).nan_to_num(torch.nan, 0, 0)

    def runs_in_bfloat16(self) -> bool:
        with torch.autocast(self._rows.device.type, torch.bfloat16):
            return self.passes([Need.INPUT_GRADIENTS])

    @staticmethod
    def _nudged(weights: Tensor, slots: list[Slot]) -> Tensor:
        weights = weights.clone()
        for part in (weights[slot.span] for slot in slots):
            part += _NUDGE * (float(part.square().mean().sqrt()) or _NUDGE) * torch.randn_like(part)
        return weights

    def _outputs(self, rows: Tensor) -> None:
        if (shape := self._model.predict(rows).shape) != (len(rows), self._server.classes):
            raise ValueError(f"it gave shape {tuple(shape)} for {len(rows)} samples")

    def _loss(self, logits: Tensor) -> Tensor:
        if not logits.requires_grad:
            raise ValueError("no gradient flows from its outputs")
        return functional.cross_entropy(logits, logits.argmin(dim=1))

    def _input_gradients(self, rows: Tensor) -> None:
        inputs = self._server.inputs
        parts, leaves = inputs.parts(rows), list[Tensor]()

        def watched(tensor: Tensor) -> Tensor:
            leaves.append(tensor.detach().requires_grad_())
            return leaves[-1].clone()

        with ExitStack() as hooks:
            if inputs.tokens:
                for table in (layer for layer in self._model.module.modules() if isinstance(layer, TABLES)):
                    hooks.enter_context(table.register_forward_hook(lambda _, __, output: watched(output)))
            else:
                parts[inputs.main] = watched(parts[inputs.main])
            logits = self._model(parts)
        # A model may take a table's columns as categories, and ids as anything.
        optional = not leaves or (not inputs.tokens and parts[inputs.main].ndim <= 2)
        if logits.requires_grad or not optional:
            slopes = torch.autograd.grad(self._loss(logits), leaves, allow_unused=True)
            if not optional and all(slope is None for slope in slopes):
                raise ValueError("no gradient reaches its input")

    def _weight_gradients(self, rows: Tensor) -> None:
        model = self._model
        with model.differentiable(model.parameters):
            slopes = torch.autograd.grad(self._loss(model(rows)), model.trainable, allow_unused=True)
        # An unused layer has no gradient either, but neither does it move the outputs.
        if unreached := [slot for slot, slope in zip(self._slots, slopes, strict=True) if slope is None]:
            other = self._nudged(self._weights, unreached)
            if not torch.equal(self._run(self._weights, rows), self._run(other, rows)):
                raise ValueError(f"no gradient reaches {unreached[0].names[0]!r} or others that move its outputs")

    def _run(self, weights: Tensor, rows: Tensor) -> Tensor:
        with seeds.seeded_globals(rows.device, "same draws"):
            return self._model.load(weights).predict(rows)

    def _batch_statistics(self, rows: Tensor) -> None:
        with self._model.batch_statistics():
            self._model.predict(rows)

    def _training(self, rows: Tensor) -> None:
        model = self._model.twin()
        model.module.train()
        with model.differentiable(model.trainable):
            self._loss(model(rows)).backward()
