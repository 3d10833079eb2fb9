"""BERT's transformer layers, as all the families store them."""

from collections.abc import Mapping, Sequence

import torch

from chiasm.converting.checkpoint import Checkpoint, Weights, within
from chiasm.converting.facts import Facts
from chiasm.encoders.renaming import FOREIGN_ACTIVATIONS
from chiasm.nn.blocks import StackShape

BERT_HEADS = {768: 12, 1024: 16}  # by width

_PROJECTIONS = [f"attention.self.{part}" for part in ("query", "key", "value")]
_OTHERS = {
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}


def read_stack(
    checkpoint: Checkpoint,
    facts: Facts,
    layers: str,
    field_prefix: str = "",
    published_heads: Mapping[int, int] = BERT_HEADS,
) -> tuple[StackShape, Weights]:
    inner_width, width = checkpoint.size(f"{layers}.0.intermediate.dense")
    facts.require(f"{field_prefix}hidden_size", width)  # Or it is another model's config.
    if (activation := facts.get(f"{field_prefix}hidden_act", "gelu")) not in FOREIGN_ACTIVATIONS:
        raise facts.refusal(f"{field_prefix}hidden_act")
    shape = StackShape(
        width=width,
        layers=facts.get(f"{field_prefix}num_hidden_layers", checkpoint.count(layers)),
        heads=count_heads(checkpoint, facts, f"{field_prefix}num_attention_heads", width, published_heads),
        inner_width=inner_width,
        activation=FOREIGN_ACTIVATIONS[activation],
        norm_eps=facts.get("layer_norm_eps", 1e-12),
    )
    weights: Weights = {}
    for number in range(shape.layers):
        weights |= within(
            f"blocks.{number}", read_block(checkpoint, f"{layers}.{number}.", _PROJECTIONS, _OTHERS)
        )
    return shape, weights


def read_block(
    checkpoint: Checkpoint, prefix: str, projections: Sequence[str], others: Mapping[str, str]
) -> Weights:
    """The three `projections`, of queries, keys and values, are fused."""
    if len({checkpoint.size(prefix + each) for each in projections}) > 1:
        raise checkpoint.fault(f"{prefix}{projections[0]} and its keys and values differ in shape")
    fused = {
        f"attention.qkv.{kind}": torch.cat(
            [checkpoint.take(f"{prefix}{each}.{kind}") for each in projections]
        )
        for kind in ("weight", "bias")
    }
    return fused | checkpoint.layers(others, prefix)


def count_heads(
    checkpoint: Checkpoint, facts: Facts, field: str, width: int, published: Mapping[int, int]
) -> int:
    """No tensor tells it, and a wrong guess would run without complaint."""
    heads = facts.find(field, int)
    if heads is None and width not in published:
        raise checkpoint.fault(f"it has no published size, so it needs a --config with {field}")
    if heads is not None and (heads < 1 or width % heads):
        raise facts.refusal(field)
    return heads or published[width]
