"""All that the defence knows of a kind of input: what a trigger is there, how to improve one, and how to name it."""

import torch

from fedsieve.core.server import Server
from fedsieve.spaces.base import Space
from fedsieve.spaces.grid import Grid
from fedsieve.spaces.table import Table
from fedsieve.spaces.tokens import Tokens


def of(server: Server, generator: torch.Generator) -> Space:
    """The space of the server's samples."""
    inputs = server.inputs
    kind = Tokens if inputs.tokens else Grid if len(inputs.shapes[inputs.main]) > 1 else Table
    return kind(server, generator)
