"""What all readers of transformers' checkpoints share."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from chiasm.nn.blocks import Activation

FOREIGN_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "gelu_sigmoid",
    "relu": "relu",
}


def rename(theirs: Mapping[str, Tensor], modules: Mapping[str, str]) -> dict[str, Tensor]:
    """Their module names to ours, by pattern, with query, key and value fused. Others are left behind."""
    ours = {}
    for name, tensor in theirs.items():
        module, _, kind = name.rpartition(".")
        for pattern, replacement in modules.items():
            if match := re.fullmatch(pattern, module):
                ours[f"{match.expand(replacement)}.{kind}"] = tensor
    for name in [name for name in ours if ".attention.q." in name]:
        parts = [ours.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        ours[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return ours
