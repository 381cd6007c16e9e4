"""The report's pictures, as data URIs."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import image, ticker
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart; the dashes differ too.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", "-.", ":")


def _uri(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def curve(rounds: Sequence[Mapping[str, Any]], measure: str, title: str, window: tuple[int, int] | None) -> str:
    """A measure by round for each defence, with the attack's rounds shaded."""
    figure = Figure(figsize=(5.2, 3.4), layout="constrained")
    axes = figure.subplots()
    if window:
        axes.axvspan(window[0] - 0.5, window[1] + 0.5, color="0.93", label="attack")
    names = dict.fromkeys(record["defense"] for record in rounds)
    for name, colour, dashes in zip(names, itertools.cycle(_COLOURS), itertools.cycle(_DASHES)):
        measured = [record for record in rounds if record["defense"] == name and record.get(measure) is not None]
        values = [record[measure] for record in measured]
        axes.plot([record["round"] for record in measured], values, color=colour, ls=dashes, marker=".", label=name)
    axes.set(title=title, xlabel="Round", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return _uri("svg+xml", content)


def trigger(change: np.ndarray) -> str:
    """A trigger's change to a grey image (C x H x W), stretched to full contrast."""
    shown = 0.5 + 0.5 * change / max(float(np.abs(change).max()), 1e-12)
    rgb = np.ascontiguousarray(np.broadcast_to(shown.transpose(1, 2, 0), (*shown.shape[1:], 3)))
    image.imsave(content := io.BytesIO(), rgb.clip(0, 1), format="png")
    return _uri("png", content)
