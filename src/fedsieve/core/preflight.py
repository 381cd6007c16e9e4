"""Trying at construction what a recipe will do with the model, so that no round fails or is blind."""

from collections.abc import Callable, Collection
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsieve.core import pace, seeds
from fedsieve.core.layout import Slot
from fedsieve.core.problems import Problems
from fedsieve.core.replica import copied, logits_of
from fedsieve.core.server import Server
from fedsieve.core.stage import Need

_NUDGE = 0.1  # of each tensor's own size
_BATCHES = (1, 5)  # the server's own checks ran 2
_USE_AUTOGRAD = "Pass use_reentrant=False to any checkpointing, and freeze by requires_grad_(False), not by no_grad."
_ADVICE = {
    Need.OUTPUTS: "It must take any number of images, and give a row of logits for each.",
    Need.INPUT_GRADIENTS: _USE_AUTOGRAD,
    Need.WEIGHT_GRADIENTS: _USE_AUTOGRAD,
    Need.OUTPUT_LAYER: _USE_AUTOGRAD,
    Need.BATCH_STATISTICS: "Pass it without hooks or wrappers that only the clients' training needs.",
    Need.TRAINING: "It must give logits in training mode too. Pass it without wrappers that only clients need.",
}


def check(server: Server, model: nn.Module, needs: Collection[Need]) -> None:
    """Raise ValueError with every need that the model does not meet. Sets how the server's copy is run."""
    if not needs or server.held is None:
        return
    problems = Problems()
    with seeds.seeded_globals(server.layout.device, "preflight"), torch.enable_grad():
        flight = _Flight(server, server.held)
        flight.attempt(Need.OUTPUTS)
        flight.choose_mode(model)
        if not flight.passes(needs):  # some models fail in the faster memory layout, and only on the way back
            server.replica.module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            server.replica.attach()
            for need in (need for need in Need if need in needs):
                with problems:
                    flight.attempt(need)
        server.bfloat16 = pace.has_bfloat16(server.layout.device) and flight.runs_in_bfloat16()
        server.replica.load(flight.start)
    problems.raise_any()


class _Flight:
    """The trials. They run on nudged weights, as a layer that starts at zero would hide what lies before it."""

    def __init__(self, server: Server, images: Tensor) -> None:
        self._server, self._model = server, server.replica
        self._images = images[torch.arange(max(_BATCHES)) % len(images)]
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

    def attempt(self, need: Need) -> None:
        try:
            for size in _BATCHES:
                self._model.load(self._weights)
                self._trials[need](self._images[:size].clone())
        except Exception as error:
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:200] or type(error).__name__
            raise ValueError(f"The recipe needs the model to {need.value}, but: {cause}. {_ADVICE[need]}") from error

    def passes(self, needs: Collection[Need]) -> bool:
        with suppress(ValueError):
            for need in needs:
                self.attempt(need)
            return True
        return False

    def choose_mode(self, original: nn.Module) -> None:
        """Find a way to run the copy in which loaded weights act as they do in the model itself."""
        expected, again = self._as_users_run_it(original, self._weights, 2)
        (before,) = self._as_users_run_it(original, self.start, 1)
        if not (change := (expected - before).norm()) > 0:
            raise ValueError(
                "Other weights leave the model's outputs as they were, or make them NaN, so no update could be "
                "judged. Its forward pass must use the trainable tensors of its state dict, and no copy of them."
            )
        for calls_eval in (False, True):
            self._model.calls_eval = calls_eval
            with suppress(Exception):  # a model may need what its own eval() prepares
                self._model.load(self.start).predict(self._images)
                error = self._centred(self._model.load(self._weights).predict(self._images)) - expected
                if error.norm() <= 0.1 * change + 3 * (again - expected).norm() + 1e-4 * expected.norm():
                    return
        raise ValueError(
            "The model's outputs do not follow the weights that are copied into it. "
            "Let its forward pass read its parameters each time, and keep nothing that was computed from them."
        )

    @torch.no_grad()
    def _as_users_run_it(self, original: nn.Module, weights: Tensor, times: int) -> list[Tensor]:
        module = copied(original, self._server.layout.dtype)
        module.train()
        module.load_state_dict(self._server.layout.unflatten(weights, module.state_dict()))
        module.eval()
        outputs = (logits_of(module(self._images.clone())) for _ in range(times))
        return [self._centred(self._model.as_logits(output)) for output in outputs]

    @staticmethod
    def _centred(logits: Tensor) -> Tensor:
        return (logits - logits.mean(dim=1, keepdim=True)).nan_to_num(torch.nan, 0, 0)

    def runs_in_bfloat16(self) -> bool:
        with torch.autocast(self._images.device.type, torch.bfloat16):
            return self.passes([Need.INPUT_GRADIENTS])

    @staticmethod
    def _nudged(weights: Tensor, slots: list[Slot]) -> Tensor:
        weights = weights.clone()
        for part in (weights[slot.span] for slot in slots):
            part += _NUDGE * (float(part.square().mean().sqrt()) or _NUDGE) * torch.randn_like(part)
        return weights

    def _outputs(self, images: Tensor) -> None:
        if (shape := self._model.predict(images).shape) != (len(images), self._server.classes):
            raise ValueError(f"it gave shape {tuple(shape)} for {len(images)} images")

    def _loss(self, logits: Tensor) -> Tensor:
        if not logits.requires_grad:
            raise ValueError("no gradient flows from its outputs")
        return functional.cross_entropy(logits, logits.argmin(dim=1))

    def _input_gradients(self, images: Tensor) -> None:
        torch.autograd.grad(self._loss(self._model(images.requires_grad_())), images)

    def _weight_gradients(self, images: Tensor) -> None:
        model = self._model
        with model.differentiable(model.parameters):
            slopes = torch.autograd.grad(self._loss(model(images)), model.trainable, allow_unused=True)
        # An unused layer has no gradient either, but neither does it move the outputs.
        if unreached := [slot for slot, slope in zip(self._slots, slopes, strict=True) if slope is None]:
            other = self._nudged(self._weights, unreached)
            if not torch.equal(self._run(self._weights, images), self._run(other, images)):
                raise ValueError(f"no gradient reaches {unreached[0].names[0]!r} or others that move its outputs")

    def _run(self, weights: Tensor, images: Tensor) -> Tensor:
        with seeds.seeded_globals(images.device, "same draws"):
            return self._model.load(weights).predict(images)

    def _batch_statistics(self, images: Tensor) -> None:
        with self._model.batch_statistics():
            self._model.predict(images)

    def _training(self, images: Tensor) -> None:
        model = self._model.twin()
        model.module.train()
        with model.differentiable(model.trainable):
            self._loss(model(images)).backward()
