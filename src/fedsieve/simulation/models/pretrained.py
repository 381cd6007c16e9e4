"""Pretrained models by their name on the Hugging Face Hub, or from a folder that `save_pretrained` wrote."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve.simulation.config import Model
from fedsieve.simulation.data.dataset import Dataset
from fedsieve.simulation.data.texts import Text, Tokenizer
from fedsieve.simulation.models import timm_resnet
from fedsieve.simulation.models.tuning import Tuned

# The fused kernels have no forward or second derivatives, which defences and attacks take.
_LOADING: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}


class ImageClassifier(Tuned):
    """A head on the pooled output."""

    def features(self, inputs: Tensor) -> Tensor:
        output = self.backbone(inputs.expand(-1, 3, -1, -1))
        return output if isinstance(output, Tensor) else output.pooler_output.flatten(1)


class TextClassifier(Tuned):
    """A head on the mean over the tokens that are not padding."""

    def __init__(self, backbone: nn.Module, head: nn.Module, tune: str, rank: int, padding: int) -> None:
        super().__init__(backbone, head, tune, rank)
        self.padding = padding

    def features(self, inputs: Tensor) -> Tensor:
        mask = inputs != self.padding
        hidden = self.backbone(input_ids=inputs, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)


class LanguageModel(Tuned):
    """The model's own head at every position."""

    def features(self, inputs: Tensor) -> Tensor:
        return self.backbone(input_ids=inputs, use_cache=False).last_hidden_state


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(f"model.name: {name} needs the extra: pip install 'fedsieve[pretrained]' ({error})") from error
    except Exception as error:  # the Hub's client lets its transport's own errors through
        raise ValueError(f"model.name: cannot load {name}: {str(error).strip().splitlines()[0]}") from error


def _transformers() -> Any:
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def tokenizer(name: str) -> Tokenizer:
    with _loading(name):
        # Texts are cut after they are tokenised, so the model's own limit needs no warning.
        found = _transformers().AutoTokenizer.from_pretrained(name, model_max_length=sys.maxsize)
        found.pad_token = found.pad_token or found.eos_token
        return found


def build(settings: Model, data: Dataset) -> Tuned:
    """The model that `settings` name, with a new head for the data's classes, or its own for next tokens."""
    name, how, classes = settings.name, (settings.tune, settings.rank), len(data.classes)
    with _loading(name):
        if timm_resnet.is_named(name):
            _check_inputs("pixel_values", data)
            return ImageClassifier(timm_resnet.backbone(name), nn.Linear(timm_resnet.FEATURES, classes), *how)
        if data.kind == "next-token":
            return _language_model(settings)
        backbone = _transformers().AutoModel.from_pretrained(name, **_LOADING)
        _check_inputs(backbone.main_input_name, data)
        config = backbone.config
        head = nn.Linear(config.hidden_sizes[-1] if hasattr(config, "hidden_sizes") else config.hidden_size, classes)
        if not isinstance(data, Text):
            return ImageClassifier(backbone, head, *how)
        if hasattr(backbone, "pooler"):
            backbone.pooler = None  # unused, so it would travel and never change
        return TextClassifier(backbone, head, *how, data.tokenizer.pad_token_id)


def _language_model(settings: Model) -> LanguageModel:
    whole = _transformers().AutoModelForCausalLM.from_pretrained(settings.name, **_LOADING)
    if not getattr(whole.config, "is_decoder", True) and hasattr(whole, "cls"):
        raise ValueError("it is an encoder, which sees the token that it is to predict")
    head = whole.get_output_embeddings()
    if settings.tune == "head":
        head = copy.deepcopy(head)  # it may share the embedding's weights, which stay frozen
    return LanguageModel(whole.base_model, head.requires_grad_(settings.tune != "lora"), settings.tune, settings.rank)


def _check_inputs(takes: str, data: Dataset) -> None:
    if takes != {"images": "pixel_values", "text": "input_ids"}.get(data.kind):
        raise ValueError(f"it takes {takes}, but the data's kind is {data.kind!r}")
