"""Named defences. Each function returns the stages of one, for `Defense(model, recipe)`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fedsieve import stages
from fedsieve.core.names import unknown

if TYPE_CHECKING:
    from fedsieve.core.stage import Stage
else:
    Stage = Any  # importing the real one would load PyTorch just to list the recipes

RECIPES: dict[str, Callable[[], list[Stage]]] = {}
Make = TypeVar("Make", bound=Callable[..., list[Stage]])


def recipe(make: Make) -> Make:
    """List a function under its name, with hyphens. All its options need defaults."""
    RECIPES[make.__name__.replace("_", "-")] = make
    return make


@recipe
def default(*, false_alarm_rate: float = 0.002) -> list[Stage]:
    """The trigger bank, with robust clipping and a guard on accuracy."""
    return [stages.RobustClip(), stages.TriggerBank(false_alarm_rate), stages.Guard(), stages.Mean()]


@recipe
def fedavg() -> list[Stage]:
    """No defence beyond the validation gate."""
    return [stages.Mean()]


@recipe
def indicator(
    *,
    size: int = 800,
    epochs: int = 200,
    lr: float = 0.005,
    penalty: float = 0.1,
    threshold: float | None = None,
    published: bool = False,
    max_drift: float = 0.1,
    restore_statistics: bool = True,
    clip: float | None = None,
) -> list[Stage]:
    """BackdoorIndicator: plants a probe that only backdoor training keeps alive.

    `clip` bounds each update's length before inspection. `stages.Indicator` explains the rest.
    """
    clipping = [] if clip is None else [stages.NormClip(clip, before_inspection=True)]
    probe = stages.Indicator(size, epochs, lr, penalty, threshold, published, max_drift, restore_statistics)
    return [*clipping, probe, stages.Mean()]


@recipe
def detrigger(
    *, temperature: float = 5.0, refinements: int = 3, success: float = 0.6, memory: int = 3, to_zero: bool = False
) -> list[Stage]:
    """DeTrigger: recovers patch triggers from input gradients, and prunes them out.

    `stages.DeTrigger` explains the options.
    """
    return [stages.DeTrigger(temperature, refinements, success, memory, to_zero), stages.Mean()]


@recipe
def indicator_flame(
    *, noise: float = 0.001, epochs: int = 200, lr: float = 0.005, published: bool = False
) -> list[Stage]:
    """FLAME with the indicator in place of its clustering."""
    return [stages.Indicator(epochs=epochs, lr=lr, published=published), *flame(noise=noise)[1:]]


@recipe
def norm_clip(*, bound: float | None = 3.0) -> list[Stage]:
    """Cuts every update to a fixed length."""
    return [stages.NormClip(bound), stages.Mean()]


@recipe
def weak_dp(*, bound: float = 5.0, noise: float = 0.025) -> list[Stage]:
    """Clipping and a little Gaussian noise. It gives no useful privacy."""
    return [stages.NormClip(bound), stages.Mean(), stages.Noise(noise)]


@recipe
def median() -> list[Stage]:
    """The median of each coordinate."""
    return [stages.Median()]


@recipe
def trimmed_mean(*, share: float = 0.2) -> list[Stage]:
    """The mean of each coordinate, less a share at each end."""
    return [stages.TrimmedMean(share)]


@recipe
def krum(*, attackers: int | None = None) -> list[Stage]:
    """The one update nearest to its neighbours."""
    return multi_krum(attackers=attackers, keep=1)


@recipe
def multi_krum(*, attackers: int | None = None, keep: int | None = None) -> list[Stage]:
    """The mean of the updates nearest to their neighbours."""
    return [stages.Krum(attackers, keep), stages.Mean()]


@recipe
def fltrust(*, lr: float = 0.02, epochs: int = 8) -> list[Stage]:
    """Weighs updates by their agreement with the server's own. Needs labels."""
    return [stages.FLTrust(lr, epochs), stages.Mean()]


@recipe
def foolsgold(*, memory: int = 1000) -> list[Stage]:
    """Weighs down clients whose histories resemble each other."""
    return [stages.FoolsGold(memory), stages.Mean()]


@recipe
def deepsight(*, noise_images: int = 20_000) -> list[Stage]:
    """Clusters output-layer changes and responses to noise, and clips."""
    return [stages.DeepSight(noise_images), stages.NormClip(), stages.Mean()]


@recipe
def rflbat() -> list[Stage]:
    """Keeps the least uniform cluster in two principal components."""
    return [stages.RFLBAT(), stages.Mean()]


@recipe
def flame(*, noise: float = 0.001) -> list[Stage]:
    """Keeps the majority cluster, clips to the median length, and adds noise."""
    return [stages.MajorityCluster(), stages.NormClip(), stages.Mean(), stages.Noise(noise, relative=True)]


@recipe
def neural_cleanse(*, passes: int = 100, batches: int = 1) -> list[Stage]:
    """Rejects models in which one label needs an unusually small trigger."""
    return [stages.NeuralCleanse(passes, batches), stages.Mean()]


@recipe
def tabor(*, passes: int = 100, batches: int = 1) -> list[Stage]:
    """Neural Cleanse that prefers smooth triggers which work by themselves."""
    return [stages.Tabor(passes, batches), stages.Mean()]


def named(name: str) -> list[Stage]:
    """The stages of a recipe, with its default options."""
    if name not in RECIPES:
        raise ValueError(unknown("recipe", name, RECIPES))
    return RECIPES[name]()
