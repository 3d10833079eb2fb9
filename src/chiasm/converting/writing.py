"""A conversion as the files of a run."""

import re
from typing import Any

from chiasm.config import MODALITIES, Settings
from chiasm.converting.answering import as_writer
from chiasm.converting.checkpoint import within
from chiasm.converting.conversion import Conversion
from chiasm.converting.resnet import write_resnet
from chiasm.converting.vocabulary import read_tokenizer
from chiasm.data.labels import LabelSet
from chiasm.encoders.stored import StoredConfig
from chiasm.encoders.tokenizer import SpecialIds
from chiasm.files import write_json
from chiasm.models import MODELS
from chiasm.models.base import Architecture
from chiasm.models.network import Network
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS
from chiasm.nn.hardware import Hardware
from chiasm.objectives import OBJECTIVES
from chiasm.runs.folder import RunConfig, RunFolder
from chiasm.tasks import Generate, Pretraining

_INPUTS = ("image", "text")
# What Chiasm adds to the published models. As they are built, these change no output.
_OURS_ALONE = re.compile(r"blend\..*|body\.space\..*|body\.cnn\.changed|body\.[\w.]+\.(mean|scale|deviation)")


def write_run(
    folder: RunFolder, made: Conversion, model: str, task: str, labels: LabelSet, hardware: Hardware
) -> None:
    checkpoint, extractor = made.checkpoint, made.extractor
    words = len(made.body["words.weight"])
    tokenizer = read_tokenizer(checkpoint, words, made.facts.get("do_lower_case", True))
    architecture = _architecture(made, tokenizer.special)
    if task == Generate.name:
        labels = as_writer(made, tokenizer)
    if architecture.cnn:
        digest = write_resnet(folder.extractor / "backbone", architecture.cnn, made.backbone)
        extractor = extractor.model_copy(update={"files_digest": digest})
    has_five = "modalities" in MODELS[model].offers  # and can do without any of them
    config = RunConfig(
        model=model,
        architecture=architecture,
        extractor=extractor,
        task=task,
        heads=list(made.heads),
        head_shapes={name: head.shape for name, head in made.heads.items() if head.shape},
        labels=labels,
        sources={role: role for role in (MODALITIES if has_five else _INPUTS)},
        always_filled=[] if has_five else list(_INPUTS),
        data_digest="",
        settings=_settings(made, model, task, architecture),
    )
    network = config.assemble(hardware)
    _fill(network, made)
    tokenizer.save(folder.tokenizer)
    folder.write_trained_inputs(set())
    folder.write_config(config)
    folder.write_weights(network)
    write_json(
        folder.metrics, {"converted_from": {"family": checkpoint.family, "file": checkpoint.path.name}}
    )


def _architecture(made: Conversion, special: SpecialIds) -> Architecture:
    positions = len(made.body["positions.weight"])
    fields: dict[str, Any] = {
        "vocabulary": len(made.body["words.weight"]),
        "positions": positions,
        "special": special,
        "max_text_tokens": min(DEFAULT_TEXT_TOKENS, positions - 2),  # VL-BERT needs two after the text.
        "dropout": made.facts.get("hidden_dropout_prob", 0.1),
        "asks": any(head.shape and head.shape.reads == "answers" for head in made.heads.values()),
    }
    if isinstance(made.extractor, StoredConfig):
        fields["feature_width"] = made.extractor.width
    return Architecture(**fields | made.architecture)


def _settings(made: Conversion, model: str, task: str, architecture: Architecture) -> Settings:
    """Those that a training would have stored, and that the next stage inherits."""
    extractor = made.extractor
    if isinstance(extractor, StoredConfig):
        sight = extractor.model_dump(include={"max_regions"})
    else:
        sight = extractor.model_dump(include={"visuals", "backbone", "image_size"}) | {"train_backbone": True}
    trained = [name for name in OBJECTIVES if name in made.heads or name in made.headless_objectives]
    return Settings(
        model=model,
        task=task,
        objectives=trained if task == Pretraining.name else None,
        dropout=architecture.dropout,
        tags=extractor.gives_tags if "tags" in MODELS[model].offers else None,
        **sight,
        **made.settings,
    )


def _fill(network: Network, made: Conversion) -> None:
    given, ours = within("body", made.body), network.state_dict()
    for name, head in made.heads.items():
        given |= within(f"heads.{name}", head.weights)
    # These can only differ through a family's own mistake, which would leave random weights in a run.
    odd = [name for name in ours.keys() ^ given.keys() if not _OURS_ALONE.fullmatch(name)]
    assert not odd, odd
    for name, tensor in given.items():
        if tensor.shape != ours[name].shape:
            raise made.checkpoint.fault(
                f"its tensor for {name} is {tuple(tensor.shape)}, where the others call for "
                f"{tuple(ours[name].shape)}"
            )
    network.load_state_dict(ours | given)
