"""A BERT-family checkpoint, renamed for our blocks. Foreign text weights enter only here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chiasm.encoders.hub import loading, quiet_transformers
from chiasm.encoders.renaming import FOREIGN_ACTIVATIONS, rename
from chiasm.errors import RunError
from chiasm.nn.blocks import StackShape

_COUNT_POSITIONS_FROM_PADDING = ("roberta", "xlm-roberta", "camembert")
_FAMILY = ("bert", "distilbert", "electra", *_COUNT_POSITIONS_FROM_PADDING)
_LAYER = r"(?:encoder|transformer)\.layer\.(\d+)\."
RENAMES = {
    r"embeddings\.word_embeddings": "words",
    r"embeddings\.position_embeddings": "positions",
    r"embeddings\.token_type_embeddings": "segments",
    r"embeddings\.LayerNorm": "embedding_norm",
    _LAYER + r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_lin)": r"stack.blocks.\1.attention.\2",
    _LAYER + r"attention\.(?:output\.dense|out_lin)": r"stack.blocks.\1.attention.out",
    _LAYER + r"(?:attention\.output\.LayerNorm|sa_layer_norm)": r"stack.blocks.\1.attention_norm",
    _LAYER + r"(?:intermediate\.dense|ffn\.lin1)": r"stack.blocks.\1.expand",
    _LAYER + r"(?:output\.dense|ffn\.lin2)": r"stack.blocks.\1.contract",
    _LAYER + r"(?:output\.LayerNorm|output_layer_norm)": r"stack.blocks.\1.feed_forward_norm",
    r"pooler\.dense": "pooler",
    r"cls\.predictions\.transform\.dense|lm_head\.dense|vocab_transform": "word_head.dense",
    r"cls\.predictions\.transform\.LayerNorm|lm_head\.layer_norm|vocab_layer_norm": "word_head.norm",
    r"cls\.predictions|lm_head|vocab_projector": "word_head",
}


@dataclass(frozen=True)
class PretrainedText:
    stack: StackShape
    weights: dict[str, Tensor]
    word_head: dict[str, Tensor]  # empty when the checkpoint has none, as MiniLM's has not


def load_bert(folder: Path, source: str) -> PretrainedText:
    with loading(source, "text encoder"), quiet_transformers():
        from transformers import AutoConfig, AutoModelForPreTraining

        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        stack = _stack_shape(config, source)
        model, report = AutoModelForPreTraining.from_pretrained(
            folder, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    missing = set(report["missing_keys"])
    if lacking := sorted(name for name in missing if ".layer." in name or "embeddings." in name):
        raise RunError(f"The text encoder {source} lacks weights, such as {lacking[0]}.")
    prefix = model.base_model_prefix + "."
    theirs = {k.removeprefix(prefix): v for k, v in model.state_dict().items() if k not in missing}
    weights = rename(theirs, RENAMES)
    if config.model_type in _COUNT_POSITIONS_FROM_PADDING:
        weights["positions.weight"] = weights["positions.weight"][config.pad_token_id + 1 :]
    # RoBERTa has one segment and DistilBERT none; we always tell two apart.
    weights["segments.weight"] = weights.get("segments.weight", torch.zeros(1, stack.width)).repeat(2, 1)[:2]
    head = {k.removeprefix("word_head."): weights.pop(k) for k in list(weights) if k.startswith("word_head.")}
    head.pop("weight", None)  # tied to the word table
    return PretrainedText(stack, weights, head if "dense.weight" in head else {})


def _stack_shape(config: Any, source: str) -> StackShape:
    if config.model_type not in _FAMILY:
        raise RunError(f"{source} is a {config.model_type} model. A text encoder is: {', '.join(_FAMILY)}.")
    distilled = config.model_type == "distilbert"
    activation = config.activation if distilled else config.hidden_act
    unusual = {
        f"the activation {activation}": activation not in FOREIGN_ACTIVATIONS,
        "relative positions": getattr(config, "position_embedding_type", "absolute") != "absolute",
        "narrow embeddings": getattr(config, "embedding_size", config.hidden_size) != config.hidden_size,
    }
    if found := [feature for feature, present in unusual.items() if present]:
        raise RunError(f"The text encoder {source} uses {found[0]}, which BERT's layers do not have.")
    return StackShape(
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        inner_width=config.hidden_dim if distilled else config.intermediate_size,
        activation=FOREIGN_ACTIVATIONS[activation],
        norm_eps=1e-12 if distilled else config.layer_norm_eps,
    )
