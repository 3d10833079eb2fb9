"""A linear layer's weights in int8, with its input's outliers moved into them.

The input is centred and scaled channel by channel (SmoothQuant: Xiao et al., 2022, arXiv:2211.10438), and
then each token is rounded to 256 levels between its own extremes. So the sample that gave the statistics
only balances the channels: no input is ever clipped, and no token's rounding depends on another's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chiasm.nn.linear import Linear

# For linear layers by name, [2, in]: each input channel's mean and standard deviation.
Statistics = dict[str, Tensor]


@dataclass(frozen=True)
class Quantised:
    """output = ((input * gain + shift) @ weight.T) * scale + bias"""

    gain: Tensor  # [in]
    shift: Tensor  # [in]
    weight: Tensor  # [out, in] in int8
    scale: Tensor  # [out]
    bias: Tensor  # [out]


@contextmanager
def observing(module: nn.Module, typical: bool = False) -> Iterator[Statistics]:
    """Of each linear layer's last input; of one that passes an activation, only if the sample is `typical`.

    Such inputs can be sparse, and another sample then says nothing of the channels that it left still.
    """
    statistics: Statistics = {}

    def observe(name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        values, *activation = arguments
        if typical or not activation:
            values = activation[0](values) if activation else values
            statistics[name] = torch.stack([values.mean(0), values.std(0)])

    with ExitStack() as hooks:
        for name, each in module.named_modules():
            if isinstance(each, Linear):
                hooks.enter_context(each.register_forward_pre_hook(partial(observe, name)))
        yield statistics


@torch.no_grad()
def quantise(layer: nn.Module, statistics: Tensor | None) -> Quantised:
    assert isinstance(layer, Linear)
    gain = _floored(layer.weight.square().mean(0).sqrt())
    mean = torch.zeros_like(gain)
    if statistics is not None:
        mean, gain = statistics[0], (gain / _floored(statistics[1])).sqrt()
    weight = layer.weight / gain
    # Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates. Neighbouring
    # weights that sum to at most 128 cannot overflow, and keep most of a bit more than 7-bit ones would.
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scale = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1)).clamp(min=1e-20) / 127
    rounded = weight.div_(scale[:, None]).round_().to(torch.int8)
    return Quantised(gain, -mean * gain, rounded, scale, layer.bias + (layer.weight * mean).sum(1))


def _floored(sizes: Tensor) -> Tensor:
    """A channel that hardly moves, or that no output reads, must not be scaled without bound."""
    return sizes + 0.1 * sizes.mean() + 1e-12
