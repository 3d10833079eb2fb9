"""A SigLIP, SigLIP 2 or CLIP checkpoint in transformers' layout, read for our towers.

It does not import transformers, which would take longer than to answer for one photo.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chiasm.encoders import hub
from chiasm.encoders.renaming import FOREIGN_ACTIVATIONS, rename
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.encoders.towers import PixelRules, TextRules, TowersShape
from chiasm.errors import RunError
from chiasm.nn.blocks import StackShape

ROLE = "two-tower model"

# A checkpoint's config.json leaves out what equals these.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP_TEXT = _SIGLIP | {"vocab_size": 32000, "max_position_embeddings": 64}
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_DEFAULTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # vision, text
    "siglip": (_SIGLIP | {"image_size": 224, "patch_size": 16}, _SIGLIP_TEXT),
    "siglip2": (_SIGLIP | {"num_patches": 256, "patch_size": 16}, _SIGLIP_TEXT),
    "clip": (
        _CLIP | {"image_size": 224, "patch_size": 32},
        _CLIP_TEXT | {"vocab_size": 49408, "max_position_embeddings": 77},
    ),
}

_TOWER = r"(vision|text)_model\."
_LAYER, _BLOCK = _TOWER + r"encoder\.layers\.(\d+)\.", r"\1.stack.blocks.\2."
_RENAMES = {
    _TOWER + r"embeddings\.position_embedding": r"\1.embedding.positions",
    r"text_model\.embeddings\.token_embedding": "text.embedding.words",
    r"vision_model\.embeddings\.patch_embedding": "vision.embedding.patches",
    r"vision_model\.pre_layrnorm": "vision.embedding.norm",
    _LAYER + r"self_attn\.(q|k|v|out)_proj": _BLOCK + r"attention.\3",
    _LAYER + "layer_norm1": _BLOCK + "attention_norm",
    _LAYER + "layer_norm2": _BLOCK + "feed_forward_norm",
    _LAYER + r"mlp\.fc1": _BLOCK + "expand",
    _LAYER + r"mlp\.fc2": _BLOCK + "contract",
    _TOWER + "(?:post_layernorm|final_layer_norm)": r"\1.stack.final_norm",
    r"vision_model\.head\.attention\.out_proj": "vision.head.attention.out",
    r"vision_model\.head\.layernorm": "vision.head.feed_forward_norm",
    r"vision_model\.head\.mlp\.fc1": "vision.head.expand",
    r"vision_model\.head\.mlp\.fc2": "vision.head.contract",
    "visual_projection": "vision.head",
    r"text_model\.head|text_projection": "text.head",
}
_LOOSE_TENSORS = {
    "vision_model.head.attention.in_proj_weight": "vision.head.attention.qkv.weight",
    "vision_model.head.attention.in_proj_bias": "vision.head.attention.qkv.bias",
    "vision_model.head.probe": "vision.head.probe",
    "vision_model.embeddings.class_embedding": "vision.embedding.class_token",
    "logit_scale": "logit_scale",
    "logit_bias": "logit_bias",
}
# CLIP's cosines have no zero point. This is about where its true and false pairs part.
_CLIP_EVEN_COSINE = 0.22


def read_towers(folder: Path, source: str) -> tuple[TowersShape, Tokenizer]:
    with hub.loading(source, ROLE):
        config = json.loads((folder / "config.json").read_bytes())
        if (kind := config.get("model_type")) not in _DEFAULTS:
            raise RunError(f"{source} is a {kind} model, not a SigLIP, SigLIP 2 or CLIP one.")
        vision, text = (
            defaults | (config.get(f"{name}_config") or {}) | (config.get(f"{name}_config_dict") or {})
            for name, defaults in zip(("vision", "text"), _DEFAULTS[kind], strict=True)
        )
        tokenizer, marks, padding = Tokenizer.of_towers(folder)
        clip = kind == "clip"
        shape = TowersShape(
            family="clip" if clip else "siglip",
            vision=_stack_shape(vision, source),
            text=_stack_shape(text, source),
            vector_width=config.get("projection_dim", 512) if clip else vision["hidden_size"],
            pixels=_pixel_rules(folder, kind, vision),
            words=TextRules(
                vocabulary=text["vocab_size"],
                length=text["max_position_embeddings"],
                opening=marks[:-1],
                closing=marks[-1:],
                padding=None if clip else padding,
            ),
        )
    return shape, tokenizer


def read_weights(folder: Path, source: str, shape: TowersShape, wanted: str = "") -> dict[str, Tensor]:
    """Under `vision.` and `text.`, with `logit_scale` and `logit_bias`; in fp32, and mapped if they can be.

    `wanted` is a pattern for the start of the checkpoint's own names, and spares fusing the others.
    """
    with hub.loading(source, ROLE):
        theirs = {k: v.float() for k, v in hub.read_tensors(folder).items() if re.match(wanted, k)}
    ours = rename(theirs, _RENAMES)
    ours |= {new: theirs[old].squeeze() for old, new in _LOOSE_TENSORS.items() if old in theirs}
    if (kernel := ours.get("vision.embedding.patches.weight")) is not None and kernel.ndim == 4:
        ours["vision.embedding.patches.weight"] = kernel.permute(0, 2, 3, 1).flatten(1)
    if shape.family == "clip":
        for name in ("vision.embedding.patches", "vision.head", "text.head"):
            if f"{name}.weight" in ours:
                ours[f"{name}.bias"] = torch.zeros(len(ours[f"{name}.weight"]))
        if "logit_scale" in ours:
            ours["logit_bias"] = -_CLIP_EVEN_COSINE * ours["logit_scale"].exp()
    return ours


def _stack_shape(config: Mapping[str, Any], source: str) -> StackShape:
    if config["hidden_act"] not in FOREIGN_ACTIVATIONS:
        raise RunError(f"{source} uses the activation {config['hidden_act']}, which Chiasm does not have.")
    return StackShape(
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        activation=FOREIGN_ACTIVATIONS[config["hidden_act"]],
        norm_eps=config["layer_norm_eps"],
        pre_norm=True,
    )


def _pixel_rules(folder: Path, kind: str, vision: Mapping[str, Any]) -> PixelRules:
    if (own_file := folder / "preprocessor_config.json").exists():
        given = json.loads(own_file.read_bytes())
    else:  # How transformers 5 saves a processor.
        given = json.loads((folder / "processor_config.json").read_bytes())["image_processor"]
    patch = vision["patch_size"]
    fit: dict[str, Any] = {"size": vision.get("image_size")}
    if kind == "siglip2":
        size = patch * math.isqrt(vision["num_patches"])
        fit = {"fit": "flexible", "size": size, "most_patches": given["max_num_patches"]}
    elif kind == "clip":
        side = given["size"]
        fit |= {"fit": "crop", "short_side": side if isinstance(side, int) else side["shortest_edge"]}
    return PixelRules(
        patch=patch, resample=given["resample"], mean=given["image_mean"], std=given["image_std"], **fit
    )
