"""VL-BERT: the files of jackroos/VL-BERT."""

from chiasm.converting.conversion import Conversion, Use
from chiasm.encoders.stored import StoredConfig, unconverted

_BOX_WAVES = 2048
_PROJECTION = "image_feature_extractor.obj_downsample.1"
_CNN = (
    r"image_feature_extractor\."
    r"(backbone|roi_head_feature_extractor|head|object_embed|mask_upsample|regularizing_predictor)\..*"
)


def convert(made: Conversion) -> None:
    checkpoint, facts = made.checkpoint, made.facts
    facts.require("position_padding_idx", -1)
    facts.require("obj_pos_id_relative", True)
    made.take_bert("vlbert", "vlbert.encoder", norm="embedding_LayerNorm", segments=3)
    made.take({"text_look_norm": "vlbert.visual_ln_text", "region_look_norm": "vlbert.visual_ln_object"})
    if checkpoint.has("vlbert.pooler"):
        made.take_pooler("vlbert.pooler")
    has_cnn, masks_regions = checkpoint.drop(_CNN), checkpoint.has("vlbert.mvrc_head")
    made.take_rows({"image_token": "object_linguistic_embeddings", "end_token": "vlbert.end_embedding"})
    made.take_rows({"hidden_token": "object_mask_word_embedding"}, required=masks_regions)
    made.take_rows({"no_photo": "aux_text_visual_embedding"}, facts.get("MODULE", "").endswith("Multitask"))

    if (width := checkpoint.size(_PROJECTION)[1] - _BOX_WAVES) < 1:
        raise checkpoint.fault(f"{_PROJECTION}.weight is too narrow for a box and its features")
    made.take({"appearance": _PROJECTION})
    of_box, of_features = made.body["appearance.weight"].split([_BOX_WAVES, width], 1)
    mask = made.row("object_mask_visual_embedding", width, required=masks_regions and not has_cnn)
    made.body |= {
        "appearance.weight": of_features,
        "geometry.weight": of_box,
        "geometry.bias": of_box.new_zeros(len(of_box)),
        "hidden_appearance": of_features @ mask,
    }
    made.extractor = (
        unconverted("VL-BERT's ResNet-101", width, whole_image=True)
        if has_cnn
        else StoredConfig(made_by="bottom-up", width=width, max_regions=100)
    )
    _take_pretraining_heads(made)
    _take_task_heads(made)


def _take_pretraining_heads(made: Conversion) -> None:
    has = made.checkpoint.has
    if has("vlbert.mlm_head"):
        made.take_word_head("vlbert.mlm_head.predictions")
    if has(regions := "vlbert.mvrc_head"):
        last, dense = f"{regions}.region_cls_pred", f"{regions}.transform.dense"
        shape = made.take_head("masked-region-distribution", last, dense, reads="visuals")
        made.architecture["region_classes"] = shape.outputs
    if has("vlbert.relationsip_head"):  # Spelt so.
        made.take_head("match", "vlbert.relationsip_head.caption_image_relationship")


def _take_task_heads(made: Conversion) -> None:
    checkpoint = made.checkpoint
    if checkpoint.has("final_mlp.1"):
        if made.take_head("choice", "final_mlp.1").outputs != 1:
            raise checkpoint.fault("its VQA head is not of the published CLASSIFIER_TYPE, mlm")
        made.uses["vcr"] = Use("choice")
    elif checkpoint.has("final_mlp") and checkpoint.size("final_mlp.2")[0] == 1:
        made.take_head("grounding", "final_mlp.2", "final_mlp.0.dense", reads="visuals")
        made.uses["refcoco"] = Use("grounding")
    elif checkpoint.has("final_mlp"):
        made.take_head("vqa", "final_mlp.2", "final_mlp.0.dense", "final_mlp.0.LayerNorm", reads="answers")
        made.uses["vqa"] = Use("vqa")
    if checkpoint.has("cnn_loss_reg"):
        made.take_head("object-class", "cnn_loss_reg.2", "cnn_loss_reg.0.dense", reads="visuals")
