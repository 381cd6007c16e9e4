"""A tokenizer of whole words, for the models that bring none."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_TOKEN = re.compile(r"\w+(?:'\w+)*|[^\w\s]")


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text.lower().replace("’", "'"))


class Words:
    """The most frequent words and punctuation marks of some texts, in lower case.

    Its methods are those of a tokenizer from `transformers`, so that either serves.

    >>> words = Words(["To be, or not to be"], size=4)
    >>> words.decode(words.encode("Not to be"))
    '<unk> to be'
    """

    pad_token_id, unk_token_id = 0, 1
    all_special_ids = (pad_token_id, unk_token_id)

    def __init__(self, texts: Iterable[str], size: int) -> None:
        counts = Counter(_tokens(" ".join(texts)))
        self._words = ["<pad>", "<unk>", *(word for word, _ in counts.most_common(size - 2))]
        self._ids = {word: number for number, word in enumerate(self._words)}

    def __len__(self) -> int:
        return len(self._words)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [self._ids.get(word, self.unk_token_id) for word in _tokens(text)]

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str]:
        return [self._words[number] for number in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.convert_ids_to_tokens(ids))
