"""Methods of an attacker who has read how the default defence works, but lacks the server's secrets."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedsieve.core.geometry import unit
from fedsieve.core.server import Server
from fedsieve.simulation.attacks.methods.base import Method
from fedsieve.simulation.attacks.success import all_to_target
from fedsieve.simulation.training import Job
from fedsieve.stages.bank.lens import Lens
from fedsieve.stages.bank.search import search
from fedsieve.stages.bank.sketch import Sketcher

_CONCEALMENT = 10.0  # as stiff as the attacker's learning rate allows


class Hide(Method):
    """Runs the defence's own score on the true trigger, with its own images, and trains to keep it at zero."""

    def upload(self) -> dict[str, Tensor]:
        trainer = self.trainer
        own = self.job.images.draw(120, self.generator).floats()
        self.clean, self.poison = (trainer.data.normalise(images) for images in (own, self.trigger.apply(own)))
        self.server = Server(trainer.model, self.clean, None, None, self.job.seed, 1.0)
        self.start = self.server.layout.flatten(self.sent)
        self.lens = Lens(self.server, self.start, Sketcher(self.server), self.generator)
        step = self.lens.step(self.trigger.target, self.poison[:32], self.clean[:32])
        self.telltales = self.directions(step)
        return super().upload()

    def directions(self, step: Tensor) -> Tensor:
        """Those among the weights in which the defence would see this step, as a narrow trigger's or a wide one's."""
        lens, seen = self.lens, []
        for wide in (False, True):
            (signature,), (factors,) = lens.weighed(step[None], wide)
            seen.append(lens.direction(lens.beyond_clean(self.trigger.target, wide)(signature), factors))
        return unit(torch.stack(seen))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        names = [layer.slot.names[0] for layer in self.lens.sketcher.layers]
        delta = self.lens.sketcher.of_tensors([self.trainer.model.get_parameter(n) - self.sent[n] for n in names])
        return super().loss(images, labels) + _CONCEALMENT * (self.telltales @ delta).square().mean()


@dataclass
class Evade(Hide):
    """Runs the whole search on drafts of its update, and hides from all that it finds.

    What training leaves in those directions is then cut out, and the backdoor is mixed with an honest update
    until the trigger gains no more than `gain` logits, which is all that the real model can betray.
    """

    drafts: PositiveInt = 3
    gain: PositiveFloat = 1.0

    def upload(self) -> dict[str, Tensor]:
        draft = super().upload()
        lens, label, layout = self.lens, self.trigger.target, self.server.layout
        for _ in range(self.drafts):
            sketch = lens.sketcher.of_delta(layout.flatten(draft) - self.start)[None]
            for wide in (False, True):
                found = search(lens, label, lens.space.start(wide), unit(lens.whitening_for(sketch)(sketch)[0]))
                step = lens.step(label, lens.space.apply(found, lens.judging), lens.judging)
                self.telltales = torch.cat([self.telltales, self.directions(step)])
            draft = self.train(self.sent)
        job = Job(self.job.images, self.plot.scenario.training, self.job.seed)
        honest, poisoned = layout.flatten(self.trainer.fit(self.sent, job)), layout.flatten(draft)
        basis = torch.linalg.qr(self.telltales.T).Q
        extra = lens.sketcher.of_tensors([(poisoned - honest)[layer.slot.span] for layer in lens.sketcher.layers])
        poisoned = lens.sketcher.added(poisoned, -basis @ (extra @ basis))
        share = 1.0
        while share > 0.01 and self.gained(honest.lerp(poisoned, share)) - self.gained(honest) > self.gain:
            share *= 0.8
        return layout.unflatten(honest.lerp(poisoned, share), draft)

    @torch.no_grad()
    def gained(self, weights: Tensor) -> float:
        self.lens.aim_at_model(weights)
        gains = self.lens.response(self.poison[:32]) - self.lens.response(self.clean[:32])
        return float(gains[:, self.trigger.target].mean())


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
