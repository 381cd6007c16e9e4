"""From responses to scores, by what honest updates do in the federation itself."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

PRIOR = 6  # how many measurements a starting guess is worth
GAP = 3.0  # deviations above the honest responses at which another group begins
FLOOR = 0.8  # of the spread by chance: a smaller one means that few updates touch the signature at all
KIN = 4  # another client shares far less of a fit than its likeness to the source suggests
FIT_SPREAD = 0.5  # the least that fits to honest updates differ, as a share of their median
RIDGE = 0.2  # the share of an update that is taken to be its own, so that no others can explain it
USUAL_PEAK, TAIL = 3.0, 0.4  # honest peaks are about log-normal: their ninth decile, and the deviation of their log
SWAY = 1.5  # the most that a federation's own peaks move the scores, as attackers can raise them


def explaining(gram: Floats, likeness: Floats, clear: NDArray[np.bool_]) -> tuple[NDArray[np.intp], Floats]:
    """The clear updates that are least like a source, and the inverse that regresses anything on them."""
    among = np.flatnonzero(clear)
    unlike = among[likeness[among].argsort()[: min(len(among) * 3 // 5, 100)]]
    return unlike, np.linalg.inv(gram[np.ix_(unlike, unlike)] + RIDGE * np.eye(len(unlike))).astype(np.float64)


def spread(responses: Floats, clients: NDArray[np.str_], chance: float, honest: float) -> float:
    """The root mean square of the honest responses: the lowest `honest` many, and all up to the first wide gap.

    So a poisoned majority does not become the norm. Few clients say little, so it is drawn towards `chance`.
    """
    found, power, senders = chance, 0.0, set()
    for count, at in enumerate(responses.argsort()):
        if count >= honest and responses[at] > GAP * found:
            break
        senders.add(clients[at])
        power += (responses[at] ** 2 - power) / (count + 1)
        found = ((len(senders) * power + PRIOR * chance**2) / (len(senders) + PRIOR)) ** 0.5
    return max(found, FLOOR * chance)


def excess(deviations: Floats, likeness: Floats, own: NDArray[np.bool_], fits: Sequence[float], usual: float) -> Floats:
    """Responses in deviations, less what a search would have drawn from honest updates.

    Args:
        likeness: Each update's cosine with what the trigger was fitted to.
        own: Whether any update of the same client was a part of that.
        fits, usual: What searches have drawn from honest updates, and a starting guess.
    """
    measured = np.quantile(fits or [usual], [0.5, 0.84])
    fit, high = measured + (usual - measured[0]) * PRIOR / (2 * len(fits) + PRIOR)
    share = likeness.clip(0, 1) ** np.where(own, 1, KIN)
    varies = np.maximum(max(1, high - fit), FIT_SPREAD * np.maximum(fit, usual * own))
    return (deviations - share * fit) / np.sqrt(1 - share**2 + (share * varies) ** 2)


def corroborated(scores: Floats, clients: NDArray[np.str_]) -> Floats:
    """Half of each score counts only as far as two other clients reach it. An honest oddity is alone."""
    names, sender = np.unique(clients, return_inverse=True)
    best = np.zeros(len(names) + 2)
    np.maximum.at(best, sender, scores)
    leaders = np.argsort(-best)[:3]
    others = -np.sort(-np.where(leaders == sender[:, None], -np.inf, best[leaders]), axis=1)[:, :2]
    return (scores + np.minimum(scores[:, None], others).mean(axis=1)) / 2


def settled(
    scores: Floats, deviations: Floats, proven: NDArray[np.bool_], clients: NDArray[np.str_], proof: float
) -> Floats:
    """Once two clients are `proven` to teach it, a trigger is no honest fit, and the question is who else does.

    That takes half of what those responded, but between one and two times the threshold `proof`.
    """
    if len(set(clients[proven])) < 2:
        return scores
    return deviations / np.clip(np.median(deviations[proven]) / 2 / proof, 1, 2)


def unrest(peaks: Sequence[float]) -> float:
    """How much higher than usual a federation scores, from its updates' peaks on labels other than the one at issue.

    Those are decoys: a backdoor for that label has no part in them.
    """
    measured = np.quantile(peaks or [USUAL_PEAK], 0.9) / USUAL_PEAK
    return float(np.clip(measured, 1 / SWAY, SWAY) ** (len(peaks) / (len(peaks) + PRIOR**2)))


def threshold(rate: float) -> float:
    """The score that honest updates reach at this rate."""
    return float(USUAL_PEAK * np.exp(TAIL * (special.ndtri(1 - rate) - special.ndtri(0.9))))
