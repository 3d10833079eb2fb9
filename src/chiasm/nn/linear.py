"""The linear layer. In bf16 on a CPU it keeps less for the backward pass than autograd would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.hardware import has_native_bf16

Activation = Callable[[Tensor], Tensor]


class Linear(nn.Linear):
    def forward(self, input: Tensor, activation: Activation | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, activation)


def linear(rows: Tensor, weight: Tensor, bias: Tensor, activation: Activation | None = None) -> Tensor:
    """[N, in] -> [N, out]. An `activation` is applied to the input."""
    on_cpu = rows.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    if on_cpu and len(rows) and has_native_bf16(rows.device):
        return _Bf16Linear.apply(rows.bfloat16(), weight, bias, activation)
    return F.linear(activation(rows) if activation else rows, weight, bias)


class _Bf16Linear(torch.autograd.Function):
    """The activation's output and the bf16 weights are a third of a step's memory, and cheap to redo."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, activation: Activation | None
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.activation = activation
        rows = activation(rows) if activation else rows
        # oneDNN adds the bias as it writes; `addmm` would fill the output first and read it back.
        return torch.ops.mkldnn._linear_pointwise(rows, weight.bfloat16(), bias.bfloat16(), "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        rows, weight = ctx.saved_tensors
        of_bias = gradient.sum(0)
        with torch.enable_grad():
            rows = rows.detach().requires_grad_()
            activated = ctx.activation(rows) if ctx.activation else rows
        of_weight = (gradient.T @ activated).to(weight.dtype)
        of_rows = gradient @ weight.bfloat16() if ctx.needs_input_grad[0] else None
        if ctx.activation and of_rows is not None:
            (of_rows,) = torch.autograd.grad(activated, rows, of_rows)
        return of_rows, of_weight, of_bias, None
