"""SCALE: the files of Xiaodongsuper/SCALE_code."""

from chiasm.config import CLIP_ROLES
from chiasm.console import log
from chiasm.converting.checkpoint import within
from chiasm.converting.conversion import Conversion, StoredHead, Use
from chiasm.converting.layers import read_stack
from chiasm.encoders.extractor import ClipRules
from chiasm.encoders.stored import StoredConfig
from chiasm.models.scale import Options
from chiasm.nn.blocks import StackShape
from chiasm.objectives.masked_clips import MaskedAudio, MaskedFrames
from chiasm.objectives.masked_entities import MaskedEntities
from chiasm.objectives.masked_regions import RegionFeatures
from chiasm.objectives.modality_contrast import ModalityContrast

# The release pads each modality to a fixed length, which decides where the next one's joint positions start.
SLOTS = {"text": 36, "table": 64, "image": 37, "video": 13, "audio": 81}

_LEAST_SLOTS = 3  # [CLS], a word and [SEP]
_HEADS = 8  # as published, of all stacks but the text's
_BLOCKS, _JOINT_CONFIG = "bert.cross_encoder.transformer.resblocks", "cross_config.json"
_BLOCK_PARTS = {
    "attention.out": "attn.out_proj",
    "attention_norm": "ln_1",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
    "feed_forward_norm": "ln_2",
}
_CLIP_EMBEDDINGS = {"video": "bert.video_embeddings", "audio": "bert.audio_embedding"}  # Spelt so.
_POOLERS = {"text": "t", "table": "pv", "image": "v", "video": "video", "audio": "audio"}
_GUESSING_HEADS = {"image": RegionFeatures.head, "video": MaskedFrames.head, "audio": MaskedAudio.head}
_NEVER_READ = (
    r"bert\.pv_embeddings",
    r"bert\.encoder\.(pv|video)_layer",
    r"bert\.(t|pv|v|video)_pooler",
    r"bert\.cross_encoder\.pooler",
    r"cls\.(v|t|vil)_weight_fc",
)


def convert(made: Conversion) -> None:
    checkpoint = made.checkpoint
    made.take_bert("bert.embeddings", "bert.encoder")
    width = made.take_region_embeddings("bert.v_embeddings")
    clip_widths = {role: _take_clip_embedding(made, role) for role in CLIP_ROLES}
    clip_positions = {role: len(made.body[f"clip_embeddings.{role}.positions.weight"]) for role in CLIP_ROLES}
    for role, layers in ("image", "bert.encoder.v_layer"), ("audio", "bert.encoder.audio_layer"):
        encoder, blocks = read_stack(checkpoint, made.facts, layers, "v_", {768: _HEADS})
        made.body |= within(f"encoders.{role}", blocks)
    vector_width = checkpoint.size("bert.encoder.t_pooler.dense")[0]
    made.take({f"poolers.{role}": f"bert.encoder.{short}_pooler.dense" for role, short in _POOLERS.items()})
    positions = checkpoint.take("bert.cross_encoder.embeddings.position_embeddings.weight")
    slots = _fit_slots(made, clip_positions, len(positions))
    made.body["joint_positions.weight"] = positions[: sum(slots.values())]

    if is_classifier := checkpoint.has("dense2"):
        _take_classifier(made)
    else:
        _take_pretraining_heads(made, {"image": width, **clip_widths})
    for module in _NEVER_READ:
        checkpoint.drop(rf"{module}\..+")
    options = Options(
        encoder=encoder,
        joint=_take_joint_layers(made),
        vector_width=vector_width,
        slots=slots,
        clip_positions=clip_positions,
        missing="zeros",
        aligned=not is_classifier,
        released=True,
    )
    made.architecture |= {
        "options": options.model_dump(),
        "clip_widths": clip_widths,
        "max_text_tokens": max(slots["text"], slots["table"]),
    }
    made.extractor = StoredConfig(
        made_by="bottom-up", width=width, max_regions=slots["image"] - 1, clips=ClipRules(stored=clip_widths)
    )


def _take_clip_embedding(made: Conversion, role: str) -> int:
    """Returns the width of its features."""
    module, ours = _CLIP_EMBEDDINGS[role], f"clip_embeddings.{role}"
    width = made.checkpoint.size(f"{module}.{role}_embeddings")[1]
    made.take({f"clip_maps.{role}": f"{module}.{role}_embeddings", f"{ours}.norm": f"{module}.LayerNorm"})
    made.body[f"{ours}.positions.weight"] = made.checkpoint.take(f"{module}.position_embeddings.weight")
    return width


def _fit_slots(made: Conversion, clip_positions: dict[str, int], joint_positions: int) -> dict[str, int]:
    """The published lengths. They were arguments of the training script, so a file may have less room."""
    own = dict.fromkeys(("text", "table"), len(made.body["positions.weight"])) | clip_positions
    slots = {role: min(length, own.get(role, length)) for role, length in SLOTS.items()}
    while sum(slots.values()) > joint_positions:
        slots[max(slots, key=slots.__getitem__)] -= 1
    if min(slots.values()) < _LEAST_SLOTS:
        raise made.checkpoint.fault("its position tables are too short for five modalities")
    if slots != SLOTS:
        log.warning(
            "Its position tables are too short for the published lengths, so it may have been trained on "
            f"others than these: {', '.join(f'{role} {length}' for role, length in slots.items())}."
        )
    return slots


def _take_joint_layers(made: Conversion) -> StackShape:
    """Of their own config the release heeds only the width and the heads.

    The blocks are CLIP's, but their norms have BERT's epsilon.
    """
    checkpoint, facts = made.checkpoint, made.facts.of_neighbour(_JOINT_CONFIG)
    inner_width, width = checkpoint.size(f"{_BLOCKS}.0.mlp.c_fc")
    facts.require("hidden_size", width)
    if (heads := facts.get("num_attention_heads", _HEADS)) < 1 or width % heads:
        raise checkpoint.fault(
            f"its joint layers cannot have {heads} heads. Put its {_JOINT_CONFIG} beside it"
        )
    layers = made.facts.get("co_num_layers", checkpoint.count(_BLOCKS))
    for number in range(layers):
        prefix = f"{_BLOCKS}.{number}."
        fused = {
            f"attention.qkv.{k}": checkpoint.take(f"{prefix}attn.in_proj_{k}") for k in ("weight", "bias")
        }
        made.body |= within(f"joint.blocks.{number}", fused | checkpoint.layers(_BLOCK_PARTS, prefix))
    return StackShape(
        width=width, layers=layers, heads=heads, inner_width=inner_width, activation="gelu_sigmoid"
    )


def _take_pretraining_heads(made: Conversion, widths: dict[str, int]) -> None:
    made.take_word_head("cls.predictions")
    made.headless_objectives.append(MaskedEntities.name)
    made.heads[ModalityContrast.head] = StoredHead({})
    for role, name in _GUESSING_HEADS.items():
        module = f"cls.{role}Predictions"
        dense, norm = f"{module}.transform.dense", f"{module}.transform.LayerNorm"
        outputs = made.take_head(name, f"{module}.decoder", dense, norm, reads="visuals").outputs
        if outputs != widths[role]:
            raise made.checkpoint.fault(
                f"{module} guesses {outputs} numbers, not the {widths[role]} features"
            )


def _take_classifier(made: Conversion) -> None:
    shape = made.take_head("classifier", "dense2", "dense1").model_copy(update={"activation": None})
    made.heads["classifier"] = StoredHead(made.heads["classifier"].weights, shape)
    made.uses["classify"] = Use("classifier")
    made.checkpoint.drop(r"cls\..+")  # It builds the pre-training heads too, and never calls them.
