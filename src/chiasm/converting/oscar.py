"""Oscar and VinVL: the files of microsoft/Oscar. The two differ only in the features that they read."""

from chiasm.converting.conversion import Conversion, Use
from chiasm.converting.facts import Facts
from chiasm.data.features.records import BOX_NUMBERS
from chiasm.encoders.stored import StoredConfig
from chiasm.models.oscar import Options
from chiasm.objectives.word_head import WORD_HEAD

_TRIPLES = {2: "polluted-triple", 3: "three-way-triple"}


def convert(made: Conversion) -> None:
    checkpoint, facts = made.checkpoint, made.facts
    made.take_bert("bert.embeddings", "bert.encoder")
    made.take_pooler("bert.pooler")
    # By the keys: the retrieval script turns this norm on whatever the config says.
    if has_norm := checkpoint.has("bert.LayerNorm"):
        made.take({"region_norm": "bert.LayerNorm"})
    eps = facts.get("img_layer_norm_eps", 1e-12) if has_norm else None
    made.architecture["options"] = Options(region_norm_eps=eps).model_dump()

    is_pretrained = checkpoint.has("cls.seq_relationship")
    if checkpoint.has("cls"):
        made.take_word_head("cls.predictions", may_be_untied=not is_pretrained)
    trained = facts.of_training() if made.heads and not is_pretrained else facts
    if is_pretrained:
        if (classes := checkpoint.size("cls.seq_relationship")[0]) not in _TRIPLES:
            raise checkpoint.fault(f"cls.seq_relationship has {classes} classes, not 2 or 3")
        made.take_head(_TRIPLES[classes], "cls.seq_relationship")
    elif made.heads:
        made.uses["captioning"] = _captioning(trained)
    if checkpoint.has("classifier"):
        _take_classifier(made)
    made.extractor = StoredConfig(
        made_by="vinvl" if checkpoint.family == "vinvl" else "bottom-up",
        width=made.take_projection("bert.img_embedding", BOX_NUMBERS),
        max_regions=trained.get("max_img_seq_length", 50),
        whole_image=False,
        # The published commands for NLVR2 leave them out.
        gives_tags="nlvr2" not in made.uses and trained.get("add_od_labels", True),
    )


def _captioning(trained: Facts) -> Use:
    """The defaults are those of the published commands."""
    tags = trained.get("max_seq_a_length", 40), trained.get("max_seq_length", 70)
    decoding = {
        "max_tokens": trained.get("max_gen_length", 20) - 2,
        "length_penalty": 1.0,
        "early_stop": False,
    }
    return Use(WORD_HEAD, {"tag_positions": tags}, decoding)


def _take_classifier(made: Conversion) -> None:
    checkpoint = made.checkpoint
    dense = "classifier.0" if checkpoint.has("classifier.0") else None
    norm = "classifier.2" if checkpoint.has("classifier.3") else None
    last = "classifier.3" if norm else "classifier.2" if dense else "classifier"
    if checkpoint.size(dense or last)[1] == 2 * made.width:
        made.take_head("nlvr2", last, dense, norm, "relu", reads="summary_pairs")
        made.uses["nlvr2"] = Use("nlvr2")
        return
    outputs = made.take_head("classifier", last, dense, norm, "relu").outputs
    tasks = ["vqa", "gqa"] if outputs > 1 else []
    if outputs <= 2:  # Of the published heads, only retrieval's is this small.
        tasks.insert(0 if made.facts.get("finetuning_task", "ir") == "ir" else len(tasks), "retrieval")
    made.uses |= dict.fromkeys(tasks, Use("classifier"))
