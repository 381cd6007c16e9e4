"""The user's own names for classes, columns and tokens, for reasons to be given in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fedsieve.core.problems import Problems

Names = Iterable[object] | Mapping[int, object]

_LONGEST_NAME, _LONGEST_TEXT = 40, 80


class Terms:
    """Names things in the user's terms where there are any, and by number where not.

    >>> terms = Terms(columns=["age"], classes=["shirt", "sandal"])
    >>> terms.label(1), terms.column(0), terms.words([17, 4]), Terms().label(3)
    ("class 'sandal'", '`age`', 'tokens 17, 4', 'label 3')

    Attributes:
        columns, classes: The names, or none.
        special_ids: The tokens that are no words, such as padding.
    """

    def __init__(
        self,
        columns: Names | None = None,
        classes: Names | None = None,
        tokenizer: Any = None,
        sequential: bool = False,
    ) -> None:
        self.columns, self.classes = _names("columns", columns), _names("classes", classes)
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"tokenizer must have a method decode(ids), which a {type(tokenizer).__name__} lacks.")
        self.special_ids = frozenset(map(int, getattr(tokenizer, "all_special_ids", ())))
        self._tokenizer, self._sequential = tokenizer, sequential

    def check(self, main: Tensor, classes: int) -> None:
        """Raise ValueError unless the names fit the samples' main part and the model's classes."""
        problems = Problems()
        with problems:
            if self.columns and len(self.columns) not in (main.shape[1:] or (1,)):
                raise ValueError(f"columns has {len(self.columns)} names, but the samples have shape {(*main.shape,)}.")
        with problems:
            if self.classes and len(self.classes) != classes:
                raise ValueError(f"classes has {len(self.classes)} names, but the model has {classes} classes.")
        with problems:
            if self._tokenizer is not None and not main.is_floating_point():
                try:
                    self._tokenizer.decode(main[0].flatten().tolist())
                except Exception as error:
                    raise ValueError(f"The tokenizer cannot decode the first sample: {error!r}.") from error
        problems.raise_any()

    def label(self, index: int, noun: str = "label") -> str:
        """A class or the next word. `noun` goes before one that has only a number."""
        if name := self.name(index):
            return f"{'class' if self.classes else 'the word'} '{name}'"
        return f"{noun} {int(index)}"

    def name(self, index: int) -> str:
        """The bare name of a class or of the next word, if it has one."""
        if self.classes:
            return self.classes[index] if 0 <= index < len(self.classes) else ""
        return self.text([index]) if self._sequential else ""

    def column(self, index: int) -> str:
        """A table's column, or a series' channel."""
        return f"`{self.columns[index]}`" if self.columns else str(int(index))

    def words(self, ids: Sequence[int] | Tensor) -> str:
        numbers = [int(token) for token in ids]
        if text := self.text(numbers):
            return f"'{text}'"
        return f"token{'s' * (len(numbers) != 1)} {', '.join(map(str, numbers))}"

    def text(self, ids: list[int]) -> str:
        """What the tokenizer makes of these ids, if there is one."""
        try:
            text = "" if self._tokenizer is None else str(self._tokenizer.decode(list(map(int, ids))))
        except Exception:  # a model's table is often padded beyond the vocabulary, and a verdict must not fail on that
            return ""
        return _tidy(text.strip(" "), _LONGEST_TEXT)


def _names(argument: str, given: Names | None) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, Mapping) and set(given) == set(range(len(given))):  # as `config.id2label`
        given = [given[index] for index in range(len(given))]
    if isinstance(given, str | bytes | Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a list of names in the model's order, not a {type(given).__name__}.")
    return tuple(_tidy(str(name), _LONGEST_NAME) for name in given)


def _tidy(text: str, longest: int) -> str:
    """Fit for one line of a log or a terminal."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[: longest + 1])
    return shown if len(shown) <= longest else f"{shown[: longest - 1]}…"
