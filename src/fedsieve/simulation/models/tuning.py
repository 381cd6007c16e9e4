"""A pretrained backbone under a head, of which all or a part trains."""

from typing import Self

from torch import Tensor, nn

_ATTENTION = ("query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "c_attn")


class Tuned(nn.Module):
    """Unless `tune` is "whole", the backbone's own weights are frozen, and so are its statistics and dropout."""

    def __init__(self, backbone: nn.Module, head: nn.Module, tune: str, rank: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.tune = tune
        backbone.requires_grad_(tune == "whole")
        if tune == "lora":
            _add_adapters(backbone, rank)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and self.tune == "whole")
        return self

    def features(self, inputs: Tensor) -> Tensor:
        """What the head is given."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.features(inputs))


def staying(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that never travel: all that a partly tuned model does not train."""
    if not isinstance(model, Tuned) or model.tune == "whole":
        return {}
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if not tensor.requires_grad}


def _add_adapters(backbone: nn.Module, rank: int) -> None:
    """LoRA on attention's queries and values, as Hu et al. (2022) have it, or else on the convolutions."""
    import peft

    layers = dict(backbone.named_modules())
    targets = [name for name in layers if name.rpartition(".")[2] in _ATTENTION]
    targets = targets or [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d)]
    if not targets:
        raise ValueError(f"LoRA needs convolutions, or attention layers named one of {', '.join(_ATTENTION)}")
    transposed = type(layers[targets[0]]).__name__ == "Conv1D"  # GPT-2's linear layer
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=transposed)
    peft.inject_adapter_in_model(settings, backbone)
