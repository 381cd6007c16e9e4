"""Small models of series and text."""

from torch import Tensor, nn

from fedsieve.simulation.data.words import Words


def series_cnn(shape: tuple[int, int], classes: int) -> nn.Module:
    channels = shape[0]
    layers: list[nn.Module] = []
    for width in (24, 48, 48):
        layers += [nn.Conv1d(channels, width, 5, 2, 2), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels, classes))


def _embedding(vocabulary: int, size: int) -> nn.Embedding:
    embedding = nn.Embedding(vocabulary, size, Words.pad_token_id)
    embedding.weight.data /= 10  # at PyTorch's scale, a rare word would stay noise for many epochs
    return embedding


class TextCNN(nn.Module):
    """A convolution over three words at a time, and each filter's highest response (Kim, 2014)."""

    def __init__(self, shape: tuple[int], classes: int, vocabulary: int) -> None:
        super().__init__()
        self.embed = _embedding(vocabulary, 32)
        self.filters = nn.Conv1d(32, 64, 3, padding=1)
        self.head = nn.Linear(64, classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.filters(self.embed(ids).transpose(1, 2)).amax(dim=2).relu())


class WordGRU(nn.Module):
    """Gives the next token's logits at every position."""

    def __init__(self, shape: tuple[int], classes: int, vocabulary: int) -> None:
        super().__init__()
        self.embed = _embedding(vocabulary, 48)
        self.gru = nn.GRU(48, 64, batch_first=True)
        self.head = nn.Linear(64, classes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.gru(self.embed(ids))[0])
