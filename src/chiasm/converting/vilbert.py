"""ViLBERT: the files of jiasenlu/vilbert_beta, and those of 12-in-1 (vilbert-multi-task)."""

from itertools import pairwise

from chiasm.converting.checkpoint import Checkpoint, Weights, within
from chiasm.converting.conversion import Conversion, Use
from chiasm.converting.layers import count_heads, read_block, read_stack
from chiasm.encoders.stored import StoredConfig
from chiasm.models.vilbert import Options

_CONNECTIONS = "bert.encoder.c_layer"
_PUBLISHED_HEADS = {1024: 8}
# Each --task, with its head and its task token in 12-in-1.
_TASKS = {
    "vqa": ("vqa", 1),
    "gqa": ("gqa", 15),
    "snli-ve": ("snli-ve", 13),
    "retrieval": ("choice", 7),
    "retrieval-flickr": ("choice", 8),
    "nlvr2": ("nlvr2", 12),
    "refcoco": ("grounding", 9),
}
_TWELVE_IN_ONE_HEADS = {
    "vqa": "vil_prediction",
    "gqa": "vil_prediction_gqa",
    "nlvr2": "vil_binary_prediction",
}


def convert(made: Conversion) -> None:
    checkpoint = made.checkpoint
    made.facts.require("with_coattention", True)
    made.take_bert("bert.embeddings", "bert.encoder")
    width = made.take_region_embeddings("bert.v_embeddings")
    made.take({"text_pooler": "bert.t_pooler.dense", "visual_pooler": "bert.v_pooler.dense"})
    options = _take_second_stream(made)
    made.architecture["options"] = options.model_dump(mode="json")
    is_twelve_in_one = checkpoint.has("vil_prediction.logit_fc")
    made.extractor = StoredConfig(
        made_by="resnext-152" if is_twelve_in_one else "bottom-up",
        width=width,
        max_regions=100 if is_twelve_in_one else 99,
    )
    _take_pretraining_heads(made)
    if is_twelve_in_one or checkpoint.has("vil_prediction"):
        _take_task_heads(made, is_twelve_in_one)
        for task, (head, token) in _TASKS.items():
            # The first release builds the VQA head for every task, with one output where it has no use.
            if head in made.heads and (head != "vqa" or len(made.heads[head].weights["bias"]) > 1):
                made.uses[task] = Use(head, {"task": token} if options.task_tokens else {})
        if not is_twelve_in_one:
            made.uses["vcr"] = Use("choice")


def _take_second_stream(made: Conversion) -> Options:
    checkpoint, facts = made.checkpoint, made.facts
    visual, blocks = read_stack(checkpoint, facts, "bert.encoder.v_layer", "v_", _PUBLISHED_HEADS)
    made.body |= within("visual_stack", blocks)
    width = checkpoint.size(f"{_CONNECTIONS}.0.biattention.query1")[0]
    schedule = _schedule(made, visual.layers)
    for number in range(len(schedule)):
        made.body |= within(f"connections.{number}", _connection(checkpoint, f"{_CONNECTIONS}.{number}."))
    checkpoint.drop(rf"{_CONNECTIONS}\.\d+\.biOutput\.q_dense[12]\.(weight|bias)")
    tokens = "bert.embeddings.task_embeddings.weight"
    if checkpoint.has(tokens) or facts.get("task_specific_tokens", False):
        made.body["task_tokens.weight"] = checkpoint.take(tokens)
    # The shipped configs have a `pooling_method` too, which the official code never reads.
    if (fusion := facts.get("fusion_method", "mul")) not in ("mul", "sum"):
        raise facts.refusal("fusion_method")
    return Options(
        visual=visual,
        joint_width=width,
        joint_heads=count_heads(checkpoint, facts, "bi_num_attention_heads", width, _PUBLISHED_HEADS),
        schedule=schedule,
        fusion="mul" if fusion == "mul" else "sum",
        task_tokens=len(made.body.get("task_tokens.weight", ())),
    )


def _schedule(made: Conversion, visual_layers: int) -> list[tuple[int, int]]:
    """Every published model connects its last text layers with its first visual ones."""
    count, text_layers = made.checkpoint.count(_CONNECTIONS), made.architecture["stack"].layers
    text = made.facts.find("t_biattention_id", list[int]) or range(text_layers - count, text_layers)
    visual = made.facts.find("v_biattention_id", list[int]) or range(count)
    for ids, layers in (text, text_layers), (visual, visual_layers):
        if len(ids) != len(text) or any(a > b for a, b in pairwise([0, *ids, layers])):
            raise made.checkpoint.fault("its layers do not fit t_biattention_id and v_biattention_id")
    return list(zip(text, visual, strict=True))


def _connection(checkpoint: Checkpoint, prefix: str) -> Weights:
    weights: Weights = {}
    for stream, letter, number in ("visual", "v", 1), ("text", "t", 2):
        projections = [f"biattention.{part}{number}" for part in ("query", "key", "value")]
        others = {
            "attention.out": f"biOutput.dense{number}",
            "attention_norm": f"biOutput.LayerNorm{number}",
            "expand": f"{letter}_intermediate.dense",
            "contract": f"{letter}_output.dense",
            "feed_forward_norm": f"{letter}_output.LayerNorm",
        }
        weights |= within(stream, read_block(checkpoint, prefix, projections, others))
    return weights


def _take_pretraining_heads(made: Conversion) -> None:
    made.take_word_head("cls.predictions")
    # Their class 0 is a true pair, and ours is class 1.
    flipped = {k: made.checkpoint.take(f"cls.bi_seq_relationship.{k}").flip(0) for k in ("weight", "bias")}
    made.add_head("match", flipped)
    of_features = made.facts.get("predict_feature", False) or made.facts.get("visual_target", 0) > 0
    shape = made.take_head(
        "masked-region-features" if of_features else "masked-region-distribution",
        "cls.imagePredictions.decoder",
        dense="cls.imagePredictions.transform.dense",
        norm="cls.imagePredictions.transform.LayerNorm",
        reads="visuals",
    )
    made.architecture["region_classes"] = 0 if of_features else shape.outputs


def _take_task_heads(made: Conversion, is_twelve_in_one: bool) -> None:
    if is_twelve_in_one:
        for name, module in _TWELVE_IN_ONE_HEADS.items():
            last, dense, norm = (f"{module}.logit_fc.{number}" for number in (3, 0, 2))
            made.take_head(name, last, dense, norm, "gelu", "summary_pairs" if name == "nlvr2" else "summary")
        made.take_head("snli-ve", "vil_tri_prediction")
    else:
        first, last_layer = (
            _without_weight_norm(made.checkpoint, f"vil_prediction.main.{n}") for n in (0, 3)
        )
        made.add_head("vqa", within("dense", first) | last_layer, "relu")
    made.take_head("choice", "vil_logit")
    made.take_head("grounding", "vision_logit", reads="visuals")
    made.take_head("word-score", "linguisic_logit", reads="words")  # Spelt so.


def _without_weight_norm(checkpoint: Checkpoint, module: str) -> Weights:
    length, direction, bias = (checkpoint.take(f"{module}.{k}") for k in ("weight_g", "weight_v", "bias"))
    return {"weight": direction * (length / direction.norm()), "bias": bias}
