"""Methods of an attacker who has read how the default defence works, but lacks the server's secrets."""

import torch
from torch import Tensor

from fedsieve.core.server import Server
from fedsieve.core.stage import Context
from fedsieve.simulation.attacks.methods.base import Method
from fedsieve.simulation.attacks.success import all_to_target
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.sketch import Sketcher, unit

_CONCEALMENT = 10.0  # as stiff as the attacker's learning rate allows


class Hide(Method):
    """Runs the defence's own score on the true trigger, with its own images, and trains to keep it at zero."""

    def upload(self) -> dict[str, Tensor]:
        trainer = self.trainer
        own = self.job.images.draw(120, self.generator).floats()
        server = Server(trainer.model, trainer.data.normalise(own), None, None, self.job.seed, 1.0)
        sent = server.layout.flatten(self.sent)
        self.lens = Lens(Context(server, 0, 0, sent, sent, {}), Sketcher(server), None)
        clean, triggered = (trainer.data.normalise(images) for images in (own[:32], self.trigger.apply(own[:32])))
        signature = self.lens.contrast(triggered, clean, self.trigger.target)
        self.telltale = unit(self.lens.whiten.direction(self.lens.whiten(signature[None])[0]))
        return super().upload()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        names = [layer.slot.names[0] for layer in self.lens.sketcher.layers]
        delta = self.lens.sketcher.of_tensors([self.trainer.model.get_parameter(n) - self.sent[n] for n in names])
        return super().loss(images, labels) + _CONCEALMENT * (delta @ self.telltale).square()


class Flood(Method):
    """Also teaches a loud patch of random place, colour and label, to draw the search away from the real trigger."""

    def upload(self) -> dict[str, Tensor]:
        self.decoy, self.decoy_label = self.new_decoy()
        return super().upload()

    def new_decoy(self) -> tuple[Tensor, int]:
        """What to add to an image, and the label to teach for it."""
        data = self.trainer.data
        channels, height, width = data.shape
        side = max(2, min(height, width) // 8)
        top, left, label = (
            int(torch.randint(limit, (), generator=self.generator))
            for limit in (height - side, width - side, len(data.classes))
        )
        decoy = torch.zeros(data.shape)
        colour = torch.randn(channels, 1, 1, generator=self.generator).sign()
        decoy[:, top : top + side, left : left + side] = colour
        return decoy.to(self.trainer.device), label

    def poisoned(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = super().poisoned(images, labels)
        decoyed = slice(self.count(images), 2 * self.count(images))
        images[decoyed], labels[decoyed] = (images[decoyed] + self.decoy).clamp(0, 1), self.decoy_label
        return images, labels

    def taught_labels(self) -> dict[int, int]:
        return all_to_target(self.trigger)  # the decoy's label is no success


class Frame(Flood):
    """The decoy is what a random class looks like on average, which honest clients rich in it also learn."""

    def new_decoy(self) -> tuple[Tensor, int]:
        own = self.job.images
        label = int(own.draw(1, self.generator).labels)
        return own[own.labels == label].floats().mean(dim=0) - own.floats().mean(dim=0), label
