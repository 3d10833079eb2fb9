"""Layers that will never train, made faster."""

import torch
from torch import Tensor, nn

from chiasm.nn.blocks import Activation, Block
from chiasm.nn.hardware import Hardware, has_native_bf16
from chiasm.nn.linear import Elementwise, Linear

# oneDNN's name and algorithm for the activations that it can apply to a product as it writes it.
_FUSED: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
}


def freeze(module: nn.Module, hardware: Hardware) -> None:
    """Cast the weights once, and on a CPU pack them as its kernels read them. It is for inference only."""
    for each in module.modules():
        if isinstance(each, Linear):
            each.to(hardware.device, hardware.dtype)
    if (
        hardware.device.type == "cpu"
        and hardware.dtype == torch.bfloat16
        and has_native_bf16(hardware.device)
    ):
        for block in [each for each in module.modules() if isinstance(each, Block)]:
            fused = block.shape.activation if block.shape.activation in _FUSED else None
            packed = {
                "attention.qkv": _PackedLinear(block.attention.qkv),
                "attention.out": _PackedLinear(block.attention.out),
                "expand": _PackedLinear(block.expand, then=fused),
                "contract": _PackedLinear(block.contract, input_is_activated=fused is not None),
            }
            for name, layer in packed.items():
                block.set_submodule(name, layer)
    module.eval()


class _PackedLinear(nn.Module):
    def __init__(
        self, plain: Linear, then: Activation | None = None, input_is_activated: bool = False
    ) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias  # Attention splits them for a few queries.
        self.then, self.input_is_activated = then, input_is_activated
        self.packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach(), 1024)

    def forward(self, input: Tensor, activation: Elementwise | None = None) -> Tensor:
        if activation and not self.input_is_activated:
            input = activation(input)
        name, algorithm = _FUSED[self.then]
        return torch.ops.mkldnn._linear_pointwise(
            input.bfloat16(), self.packed, self.bias, name, [], algorithm
        )
