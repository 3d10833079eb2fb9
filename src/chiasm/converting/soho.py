"""SOHO: the files of researchmm/soho."""

import torch

from chiasm.converting.checkpoint import Checkpoint, Weights, within
from chiasm.converting.conversion import Conversion, StoredHead, Use
from chiasm.converting.resnet import read_resnet
from chiasm.encoders.regions import RegionsConfig
from chiasm.encoders.stored import unconverted
from chiasm.models.soho import Options, Soho
from chiasm.objectives.word_head import WORD_HEAD

_BATCH_NORM_EPS = 1e-5
_IMAGE_SIZE = 704  # The release scales a 4:3 photo to 800 x 600, which has about as many pixels.
_BUFFERS = {"entries": "embed", "sums": "embed_avg", "counts": "cluster_size"}


def convert(made: Conversion) -> None:
    checkpoint = made.checkpoint
    made.take_bert("language.bert.embeddings", "language.bert.encoder")
    channels = checkpoint.size("neck.conv.conv")[1]
    made.body |= within("appearance", _conv_with_norm(checkpoint, "neck.conv"))
    made.take({"cell_norm": "neck.ln"})
    is_pretrained = checkpoint.has("neck.vq")
    made.take_rows({"hidden_cell": "neck.mask_emb"}, required=is_pretrained)
    options = _take_dictionary(made) if is_pretrained else Options(pool_first=True)
    width = channels * Soho.sub_cells**2
    made.architecture |= {
        "options": options.model_dump(),
        "word_head": "bare",
        "sub_cells": Soho.sub_cells,
        "feature_width": width,
    }
    if is_pretrained:
        _take_pretraining_heads(made)
    else:
        made.take_head("vqa", "head.vqa.3", "head.vqa.0", activation="relu")
        made.uses["vqa"] = Use("vqa")

    if not checkpoint.has("backbone"):
        made.extractor = unconverted("SOHO's ResNet", width, whole_image=False)
        return
    cnn, made.backbone = read_resnet(checkpoint, "backbone", channels, Soho.sub_cells)
    made.architecture["cnn"] = cnn
    made.body |= within("cnn.cnn.layers", made.backbone)
    made.extractor = RegionsConfig(
        visuals="grid",
        backbone=f"SOHO's {cnn.name}",
        image_size=_IMAGE_SIZE,
        whole_image=False,
        sub_cells=Soho.sub_cells,
        keeps_pixels=True,
    )


def _take_dictionary(made: Conversion) -> Options:
    checkpoint = made.checkpoint
    buffers = {ours: checkpoint.take(f"neck.vq.{theirs}") for ours, theirs in _BUFFERS.items()}
    made.body |= within("dictionary", buffers)
    checkpoint.drop(r"neck\.vq\.cluster_sum")  # A lifetime tally, which nothing reads.
    made.take({"entry_map": "neck.pos_line"})
    if is_gated := checkpoint.has("neck.gate_fc"):
        made.body |= within("gate", _conv_with_norm(checkpoint, "neck.gate_fc"))
    return Options(
        pool_first=True,
        entries=len(buffers["entries"]),
        rule="release",
        momentum=made.facts.get("decay", 0.4),
        mix="gate" if is_gated else "sum",
    )


def _take_pretraining_heads(made: Conversion) -> None:
    """None of them has a bias, and the cosines with the entries are not scaled."""
    table, match = made.body["words.weight"], made.checkpoint.take("head.match_class.weight")
    made.checkpoint.drop_copy("mask_l_fc.weight", table)
    made.heads[WORD_HEAD] = StoredHead({"bias": torch.zeros(len(table))})
    made.heads["masked-entries"] = StoredHead({"log_scale": torch.zeros(())})
    made.add_head("match", {"weight": match, "bias": torch.zeros(len(match))})


def _conv_with_norm(checkpoint: Checkpoint, module: str) -> Weights:
    """A 1 x 1 convolution and its batch norm, as one linear layer."""
    weight = checkpoint.take(f"{module}.conv.weight").flatten(1)
    parts = [checkpoint.take(f"{module}.bn.{k}") for k in ("weight", "bias", "running_mean", "running_var")]
    if any(part.shape != (len(weight),) for part in parts):
        raise checkpoint.fault(f"{module}.bn does not fit {module}.conv")
    checkpoint.drop(rf"{module}\.bn\.num_batches_tracked")
    gain, bias, mean, variance = parts
    scale = gain * (variance + _BATCH_NORM_EPS).rsqrt()
    return {"weight": weight * scale[:, None], "bias": bias - mean * scale}
