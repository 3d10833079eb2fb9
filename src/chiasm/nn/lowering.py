"""Blocks as an int8 program for OpenVINO, whose compiler fuses all that lies between the products.

The wiring is not written again: `Block.forward` runs on the nodes of a graph in place of tensors, with
stand-ins for its three kinds of layer.
"""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from chiasm.nn.blocks import Activation, Block
from chiasm.nn.quantisation import Quantised, Statistics, quantise
from chiasm.nn.runtime import op, ov

_ACTIVATIONS: dict[Activation, Callable[[ov.Node], ov.Node]] = {
    "gelu": lambda values: op.gelu(values, "erf"),
    # The exact form is within 0.0005 of tanh's, and three times as fast in OpenVINO.
    "gelu_tanh": lambda values: op.gelu(values, "erf"),
    "gelu_sigmoid": lambda values: op.swish(values, _constant(1.702)),
    "relu": op.relu,
}


def lower(blocks: Sequence[Block], statistics: Statistics, length: int) -> ov.Model:
    """Tokens [1, length, W] and attention's bias [1, 1, length, length] -> tokens.

    The shapes are fixed, as OpenVINO fuses next to nothing otherwise.
    """
    inputs = [
        op.parameter(shape, np.float32)
        for shape in ([1, length, blocks[0].shape.width], [1, 1, length, length])
    ]
    tokens, bias = inputs
    for number, block in enumerate(blocks):
        tokens = _on_nodes(block, statistics, f"{number}.").forward(tokens, bias)
    return ov.Model([tokens], inputs)


def _on_nodes(block: Block, statistics: Statistics, prefix: str) -> Block:
    def linear(name: str) -> Callable[[ov.Node], ov.Node]:
        layer = quantise(block.get_submodule(name), statistics.get(prefix + name))
        return lambda tokens: _linear(tokens, layer)

    qkv, out, contract = linear("attention.qkv"), linear("attention.out"), linear("contract")
    stand_in = copy.copy(block)
    vars(stand_in).update(
        training=False,
        attention=lambda tokens, bias: out(_attend(qkv(tokens), bias, block.shape.heads)),
        attention_norm=lambda tokens: _norm(tokens, block.attention_norm),
        expand=linear("expand"),
        contract=lambda tokens, _: contract(_ACTIVATIONS[block.shape.activation](tokens)),
        feed_forward_norm=lambda tokens: _norm(tokens, block.feed_forward_norm),
    )
    return stand_in


def _linear(tokens: ov.Node, layer: Quantised) -> ov.Node:
    """[1, L, in] -> [1, L, out]"""
    tokens = tokens * _constant(layer.gain) + _constant(layer.shift)
    least = op.reduce_min(tokens, [-1], True)
    step = (op.reduce_max(tokens, [-1], True) - least) * _constant(1 / 254) + _constant(1e-12)
    per_step = op.power(step, _constant(-1))
    # A whole number of steps, so that the thousands of zeros in a sparse input round without error.
    lowest = op.floor(least * per_step)
    zero, top = _constant(0), _constant(255)
    levels = op.fake_quantize(tokens * per_step - lowest, zero, top, zero, _constant(1), 256)
    # As a 1 x 1 convolution: OpenVINO's int8 matrix product is no faster than fp32 without VNNI.
    kernel = op.convert(op.constant(layer.weight.numpy()[..., None, None]), "f32")
    kernel = kernel * _constant(255 * layer.scale.view(-1, 1, 1, 1))
    image = op.transpose(op.reshape(levels, [0, 0, 1, -1], True), [0, 3, 1, 2])
    image = op.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    product = op.reshape(op.transpose(image, [0, 2, 3, 1]), [0, 0, -1], True)
    return (product + lowest * _constant(layer.weight.sum(1) * layer.scale)) * step + _constant(layer.bias)


def _attend(qkv: ov.Node, bias: ov.Node, heads: int) -> ov.Node:
    """[1, L, 3 * W] -> [1, L, W]"""
    query, key, value = (
        op.transpose(op.reshape(part, [0, 0, heads, -1], True), [0, 2, 1, 3])
        for part in op.split(qkv, 2, 3).outputs()
    )
    scores = op.matmul(query, key, False, True) * _constant(query.shape[3] ** -0.5) + bias
    mixed = op.matmul(op.softmax(scores, 3), value, False, False)
    return op.reshape(op.transpose(mixed, [0, 2, 1, 3]), [0, 0, -1], True)


def _norm(tokens: ov.Node, norm: nn.LayerNorm) -> ov.Node:
    return op.mvn(tokens, [-1], True, norm.eps, "inside_sqrt") * _constant(norm.weight) + _constant(norm.bias)


def _constant(values: torch.Tensor | float) -> ov.Node:
    return op.constant(torch.as_tensor(values, dtype=torch.float32).detach().numpy())
