"""The linear layer. In bf16 on a CPU it is faster than torch's, and keeps less for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.hardware import has_native_bf16

Elementwise = Callable[[Tensor], Tensor]

# oneDNN's 1 x 1 convolution is the same product, 5 to 15% faster, once there are rows enough to pay
# for rearranging the weights.
_LEAST_ROWS_TO_CONVOLVE = 256
_MOST_ROWS_TO_STREAM, _LEAST_WEIGHTS_TO_STREAM = 128, 1 << 17


class Linear(nn.Linear):
    def forward(self, input: Tensor, activation: Elementwise | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, activation)


def linear(rows: Tensor, weight: Tensor, bias: Tensor, activation: Elementwise | None = None) -> Tensor:
    """[N, in] -> [N, out]. An `activation` is applied to the input."""
    on_cpu = rows.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    # Autocast keeps its casts of the weights, which the many small steps of decoding cannot afford to redo.
    if (
        on_cpu
        and has_native_bf16(rows.device)
        and (torch.is_grad_enabled() or len(rows) >= _LEAST_ROWS_TO_CONVOLVE)
    ):
        return _Bf16Linear.apply(rows.bfloat16(), weight, bias, activation)
    rows = activation(rows) if activation else rows
    if not on_cpu and _waits_for_memory(rows, weight):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def _waits_for_memory(rows: Tensor, weight: Tensor) -> bool:
    """As a step of decoding does. oneDNN streams the weights up to twice as fast as the default BLAS."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and weight.is_cpu
        and rows.dtype == weight.dtype == torch.float32
        and 0 < len(rows) <= _MOST_ROWS_TO_STREAM
        and weight.numel() >= _LEAST_WEIGHTS_TO_STREAM
        and torch.backends.mkldnn.is_available()
    )


class _Bf16Linear(torch.autograd.Function):
    """The activation's output and the bf16 weights are a third of a step's memory, and cheap to redo."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, activation: Elementwise | None
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.activation = activation
        rows = activation(rows) if activation else rows
        weight, bias = weight.bfloat16(), bias.bfloat16()
        if len(rows) < _LEAST_ROWS_TO_CONVOLVE:
            return F.linear(rows, weight, bias)
        return _as_rows(F.conv2d(_as_image(rows), _as_kernel(weight), bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        rows, weight = ctx.saved_tensors
        of_bias = gradient.sum(0)
        with torch.enable_grad():
            rows = rows.detach().requires_grad_()
            activated = ctx.activation(rows) if ctx.activation else rows
        of_weight = (gradient.T @ activated).to(weight.dtype)
        of_rows = _product(gradient, weight.bfloat16()) if ctx.needs_input_grad[0] else None
        if ctx.activation and of_rows is not None:
            (of_rows,) = torch.autograd.grad(activated, rows, of_rows)
        return of_rows, of_weight, of_bias, None


def _product(left: Tensor, right: Tensor) -> Tensor:
    if len(left) < _LEAST_ROWS_TO_CONVOLVE:
        return left @ right
    return _as_rows(F.conv_transpose2d(_as_image(left), _as_kernel(right)))


def _as_image(rows: Tensor) -> Tensor:
    """[N, C] -> [1, C, N, 1], channels last: the same memory."""
    return rows.contiguous().view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _as_kernel(matrix: Tensor) -> Tensor:
    return matrix.view(len(matrix), 1, 1, -1).permute(0, 3, 1, 2)


def _as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(0, 2)
