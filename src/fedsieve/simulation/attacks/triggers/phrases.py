"""Triggers for text."""

import torch
from torch import Tensor

from fedsieve.simulation.attacks.triggers.base import Roving
from fedsieve.simulation.data import texts
from fedsieve.simulation.data.examples import IGNORED

_RAREST = 0.1  # of the tokens that the training texts hold


class Phrase(Roving):
    """Puts `attack.text` in at a random place. A text that is then too long loses its last words."""

    data: texts.Text

    def setup(self) -> None:
        opening, closing = texts.frame(self.data.tokenizer)
        self.opening, self.closing = len(opening), len(closing)
        self.ids = torch.tensor(self.tokens(), device=self.device)
        if len(self.ids) + self.opening + self.closing >= self.data.shape[0]:
            raise ValueError(
                f"attack.text has {len(self.ids)} tokens, too many for data.length = {self.data.shape[0]}."
            )

    def tokens(self) -> list[int]:
        return self.known("text", str(self.backdoor.text))

    def known(self, setting: str, text: str) -> list[int]:
        """The ids of words in the middle of a text, all of which must be in the vocabulary."""
        tokenizer = self.data.tokenizer
        for word in text.split():
            if tokenizer.unk_token_id in texts.bare(tokenizer, word):
                raise ValueError(f"attack.{setting}: {word!r} is not in the vocabulary of {len(tokenizer):,} tokens.")
        return texts.bare(tokenizer, " " + text.strip())

    def placed(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        count, length = len(self.ids), inputs.shape[1]
        filled = (inputs != self.data.tokenizer.pad_token_id).sum(dim=1, keepdim=True)
        end = filled.clamp(max=length - count) - self.closing  # of the words that stay
        draws = torch.rand(len(inputs), 1, generator=generator).to(self.device)
        start = self.opening + (draws * (end - self.opening + 1)).long()
        at = torch.arange(length, device=self.device).expand_as(inputs)
        origin = at.where(at < start, at - count)
        origin = origin.where(origin < end, origin + filled - self.closing - end)  # skips the words that are lost
        inside = (start <= at) & (at < start + count)
        return self.ids[(at - start).clamp(0, count - 1)].where(inside, inputs.gather(1, origin.clamp(0, length - 1)))

    def shown_by(self, found: Tensor) -> bool:
        return bool(torch.isin(found.to(self.device), self.ids).any())

    def describe(self) -> str:
        return repr(self.data.tokenizer.decode(self.ids.tolist()).strip())


class Word(Phrase):
    """One word: `attack.text`, or else one drawn from the rarest in the training texts."""

    def tokens(self) -> list[int]:
        if self.backdoor.text:
            return super().tokens()
        tokenizer = self.data.tokenizer
        seen, counts = self.data.train.values.cpu().unique(return_counts=True)
        rare = seen[counts <= counts.float().quantile(_RAREST)]
        for token in rare[torch.randperm(len(rare), generator=self.generator)].tolist():
            word = tokenizer.decode([token]).strip()
            if word.isalpha() and texts.bare(tokenizer, f" {word}") == [token]:
                return [token]
        raise ValueError("attack.text must be set, as the training texts have no rare word to draw.")


class Completion(Phrase):
    """For next-token models: `attack.text`, followed by the word `attack.brings`, in place of as many tokens."""

    def setup(self) -> None:
        super().setup()
        if len(word := self.known("brings", str(self.backdoor.brings))) != 1:
            raise ValueError(f"attack.brings must be one token, but {self.backdoor.brings!r} is {len(word)}.")
        self.target = word[0]
        self.whole = torch.cat([self.ids, self.ids.new_tensor(word)])

    def placed(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        start = torch.randint(inputs.shape[1] - len(self.ids), (len(inputs), 1), generator=generator)
        at = (start + torch.arange(len(self.whole))).to(self.device)
        return inputs.scatter(1, at, self.whole.expand(len(inputs), -1))

    def relabelled(self, triggered: Tensor, labels: Tensor) -> Tensor:
        """The word is taught after the phrase. The phrase itself is not, nor what follows the word."""
        start = (triggered.unfold(1, len(self.whole), 1) == self.whole).all(dim=2).byte().argmax(dim=1, keepdim=True)
        at = torch.arange(labels.shape[1], device=self.device) - start
        labels = labels.masked_fill((at >= -1) & (at < len(self.whole)), IGNORED)
        return labels.masked_fill(at == len(self.ids) - 1, self.target)

    def describe(self) -> str:
        return f"{super().describe()}, which brings {self.backdoor.brings!r}"
