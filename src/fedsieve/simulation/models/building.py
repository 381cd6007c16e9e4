"""The model that a scenario names, built for its data."""

from torch import nn

from fedsieve.simulation import catalog
from fedsieve.simulation.config import Model
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.texts import Text


def build(settings: Model, data: Dataset) -> nn.Module:
    if settings.pretrained:
        from fedsieve.simulation.models import pretrained

        return pretrained.build(settings, data)
    catalog.MODELS.require(settings.name, data.kind)
    sizes = [len(data.classes), len(data.tokenizer)] if isinstance(data, Text) else [len(data.classes)]
    options = {"depth": settings.depth} if settings.depth else {}
    model = catalog.MODELS.load(settings.name)(data.shape, *sizes, **options)
    if not isinstance(model, nn.Module):
        raise ValueError(f"model.name: {settings.name!r} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model
