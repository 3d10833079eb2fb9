"""VisualBERT: the files of uclanlp/visualbert, and those of transformers."""

from dataclasses import dataclass

from chiasm.converting.conversion import Conversion, Use
from chiasm.data.features.records import BOX_NUMBERS
from chiasm.encoders.stored import StoredConfig, unconverted

# The feature widths of the published tasks.
_NLVR2, _VCR, _FLICKR = 1024, 512, 2048 + BOX_NUMBERS
_DETECTOR = (
    r"detector\."
    r"(backbone|after_roi_align|object_embed|mask_upsample|obj_downsample|regularizing_predictor)\..*"
)
_TASKS = {
    "vqa": "vqa",
    "nlvr": "nlvr2",
    "multichoice": "vcr",
    "VisualBertForQuestionAnswering": "vqa",
    "VisualBertForVisualReasoning": "nlvr2",
    "VisualBertForMultipleChoice": "vcr",
}


@dataclass(frozen=True)
class _Names:
    body: str
    projection: str
    visual_table: str
    pretraining: str
    classifier: str
    grounding: str


_ORIGINAL = _Names(
    "bert.bert", "projection", "{}_embeddings_visual", "bert.cls", "bert.classifier", "bert.flickr_attention"
)
_TRANSFORMERS = _Names("visual_bert", "visual_projection", "visual_{}_embeddings", "cls", "cls", "attention")


def convert(made: Conversion) -> None:
    checkpoint = made.checkpoint
    names = _TRANSFORMERS if checkpoint.has(_TRANSFORMERS.body) else _ORIGINAL
    embeddings = f"{names.body}.embeddings"
    made.take_bert(embeddings, f"{names.body}.encoder")
    made.take_pooler(f"{names.body}.pooler")
    positions, segments = (
        checkpoint.take(f"{embeddings}.{names.visual_table.format(kind)}.weight")
        for kind in ("position", "token_type")
    )
    made.body |= {"visual_position": positions[0], "visual_segments.weight": segments[:2]}
    _take_heads(made, names)

    projection = f"{embeddings}.{names.projection}"
    has_boxes = "grounding" in made.uses or checkpoint.size(projection)[1] == _FLICKR
    width = made.take_projection(projection, BOX_NUMBERS * has_boxes)
    if checkpoint.drop(_DETECTOR) or width == _VCR:
        made.extractor = unconverted("VisualBERT's ResNet-50", width, whole_image=True)
    else:
        made.extractor = StoredConfig(
            made_by="bottom-up" if has_boxes else "detectron",
            width=width,
            needs_boxes=has_boxes,
            max_regions=144 if width == _NLVR2 else 100,
            whole_image=False,
        )


def _take_heads(made: Conversion, names: _Names) -> None:
    checkpoint, facts = made.checkpoint, made.facts
    if checkpoint.has(f"{names.pretraining}.predictions"):
        made.take_word_head(f"{names.pretraining}.predictions")
        made.take_head("two-caption-match", f"{names.pretraining}.seq_relationship")
    elif checkpoint.has(names.classifier):
        kind = facts.get("training_head_type", "".join(facts.find("architectures", list[str]) or ()))
        by_outputs = {1: "vcr", 2: "nlvr2"}.get(checkpoint.size(names.classifier)[0], "vqa")
        task = _TASKS.get(kind, by_outputs)
        head = "choice" if task == "vcr" else task
        made.take_head(head, names.classifier, reads="answers" if task == "vqa" else "summary")
        made.uses[task] = Use(head)
    if checkpoint.has(names.grounding):  # A phrase's score for a region is the scaled product of the two.
        made.take_head("grounding-words", f"{names.grounding}.query", reads="words")
        made.take_head("grounding-visuals", f"{names.grounding}.key", reads="visuals")
        checkpoint.drop(rf"{names.grounding}\.value\.(weight|bias)")
        made.uses["grounding"] = Use("grounding-words")
