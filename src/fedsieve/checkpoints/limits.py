"""How large a checkpoint of a model may be."""

_BYTES_PER_VALUE = 16  # float32 weights with Adam's two moments and a spare copy
_SLACK = 1 << 20
_PICKLE_STEPS = 400  # for each tensor of the model; one takes about 35


class Limits:
    """What a checkpoint of a model may hold.

    Attributes:
        size: Bytes, on disk and unpacked: 16 for each of the model's values, plus 1 MiB.
    """

    def __init__(self, values: int, tensors: int) -> None:
        self.size = _SLACK + _BYTES_PER_VALUE * values
        self.entries = 100 + 8 * tensors
        self.pickle_steps = 20_000 + _PICKLE_STEPS * tensors

    def check(self, size: int, what: str) -> None:
        if size > self.size:
            raise ValueError(f"{what} {size:,} bytes, over this model's limit of {self.size:,}")

    def check_entries(self, count: int) -> None:
        if count > self.entries:
            raise ValueError(f"the checkpoint has {count:,} entries, over this model's limit of {self.entries}")
