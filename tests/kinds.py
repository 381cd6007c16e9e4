"""Tiny models for each kind of input and output, with samples for them."""

import peft
import torch
import transformers
from torch import nn

WORDS = ["[PAD]", "[CLS]", *(f"w{number}" for number in range(2, 60))]
COUNT = 32


class Tokenizer:
    all_special_ids = (0, 1)

    def __call__(self, texts, max_length, **_):
        rows = [torch.tensor([1, *map(WORDS.index, text.split())][:max_length]) for text in texts]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}

    def decode(self, ids):
        return " ".join(WORDS[token] for token in ids)


class Categories(nn.Module):
    """Takes every column of a table as a category, so that no gradient reaches its input."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(24, 3)

    def forward(self, rows):
        return self.head(self.table(rows.long()).flatten(1))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(10, 3)

    def forward(self, numbers, site):
        return {"logits": self.head(torch.cat([numbers, self.table(site)], dim=1))}


class Recurrent(nn.Module):
    def __init__(self, words=60):
        super().__init__()
        self.table, self.cell = nn.Embedding(words, 8), nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, words)

    def forward(self, ids):
        return self.head(self.cell(self.table(ids))[0])


def mlp(outputs, *end):
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, outputs), *end)


def table():
    return torch.cat([torch.randn(COUNT, 3), nn.functional.one_hot(torch.arange(COUNT) % 3)], dim=1)


def ids():
    return torch.randint(2, len(WORDS), (COUNT, 10))


def encoded():
    """As a tokenizer gives it: texts of several lengths, padded on the right."""
    mask = (torch.arange(10) < torch.randint(4, 11, (COUNT, 1))).long()
    tokens = (ids() * mask).index_fill(1, torch.tensor(0), 1)
    return transformers.BatchEncoding({"input_ids": tokens, "attention_mask": mask})


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_labels=3, initializer_range=0.3, **sizes)
    return transformers.BertForSequenceClassification(config)


def gpt():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(WORDS), **sizes))


def lora(**options):
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2, **options))


def series_model():
    return nn.Sequential(nn.Conv1d(3, 4, 5), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


KINDS = {
    "table": lambda: (mlp(3), table()),
    "categories": lambda: (Categories(), torch.randint(5, (COUNT, 6)).float()),
    "dict of columns": lambda: (Mixed(), {"numbers": table(), "site": torch.randint(5, (COUNT,))}),
    "one logit": lambda: (mlp(1), table()),
    "flat logit": lambda: (mlp(1, nn.Flatten(0)), table()),
    "one probability": lambda: (mlp(1, nn.Sigmoid()), table()),
    "probabilities": lambda: (mlp(3, nn.Softmax(dim=1)), table()),
    "multi-label": lambda: (mlp(4, nn.Sigmoid()), table()),
    "series": lambda: (series_model(), torch.randn(COUNT, 3, 20)),
    "token ids": lambda: (nn.Sequential(nn.EmbeddingBag(len(WORDS), 8), nn.Linear(8, 3)), ids()),
    "next token": lambda: (Recurrent(), ids()),
    "bert": lambda: (bert(), encoded()),
    "lora": lambda: (lora(), encoded()),
    "gpt": lambda: (gpt(), encoded()),
}
