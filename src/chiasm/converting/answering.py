"""Which of a checkpoint's heads answers, and so what task its run is for."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import functional as F

from chiasm.console import log
from chiasm.converting.conversion import Conversion, StoredHead, Use
from chiasm.converting.vocabulary import label_set
from chiasm.data.labels import LabelSet
from chiasm.encoders.lexicon import Lexicon
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import SettingsError, listing
from chiasm.objectives.labels import SummaryLabels
from chiasm.objectives.match import Match
from chiasm.objectives.options import Choices
from chiasm.objectives.word_head import WORD_HEAD
from chiasm.objectives.writer import WRITER
from chiasm.tasks import Choice, Classify, Generate, Pretraining, Retrieval, Vqa


def choose_task(made: Conversion, asked: str | None) -> str:
    """Give the head that answers the name that its task looks for. Returns that task."""
    uses = _uses(made)
    name = asked or next(iter(made.uses), Pretraining.name)
    if name == Pretraining.name:
        return name
    if name not in uses:
        raise SettingsError(
            f"This checkpoint has no head for --task {name}. "
            f"Choose from: {listing([*uses, Pretraining.name])}."
        )
    if not asked and len({use.head for use in made.uses.values()}) > 1:
        log.warning(
            f"The {name} head answers. The file does not tell which heads were trained, "
            f"so choose with --task: {listing(made.uses)}."
        )
    use = uses[name]
    made.architecture["options"] = made.architecture.get("options", {}) | use.options
    made.settings = use.settings
    if use.head == WORD_HEAD:
        task = Generate.name
    elif name.startswith(Retrieval.name):
        _rename(made, use.head, Match.head)
        made.heads[Match.head] = _with_two_classes(made.heads[Match.head])
        task = Retrieval.name
    elif _classifies(made.heads[use.head]):
        _rename(made, use.head, SummaryLabels.head)
        task = Vqa.name if name in ("vqa", "gqa") else Classify.name
    elif use.head == Choices.head:
        task = Choice.name
    else:
        log.warning(f"Its {name} head is stored, but Chiasm has no task that answers with it.")
        return Pretraining.name
    # SOHO's head for hidden cells has no trained weights, and only pre-training builds it.
    made.heads = {key: head for key, head in made.heads.items() if head.shape or key == WORD_HEAD}
    return task


def choose_labels(made: Conversion, names: Sequence[str] | None) -> LabelSet:
    if SummaryLabels.head not in made.heads:
        if names is not None:
            raise SettingsError("--labels names a classifier's classes, and no classifier answers here.")
        return LabelSet()
    count = len(made.heads[SummaryLabels.head].weights["bias"])
    stored = made.facts.find("id2label", dict[int, str]) or {}
    if names is None and sorted(stored) == list(range(count)) and stored[0] != "LABEL_0":
        names = [stored[number] for number in range(count)]
    if names is None:
        log.warning(f"Its {count:,} classes are numbered from 0. Name them with --labels.")
        names = [str(number) for number in range(count)]
    return label_set(names, count)


def as_writer(made: Conversion, tokenizer: Tokenizer) -> LabelSet:
    """Turn the masked-word head into one that writes every piece of the vocabulary."""
    pieces, weights = Lexicon.of_word_pieces(tokenizer).pieces, made.heads.pop(WORD_HEAD).weights
    ids = torch.tensor([meaning for _, meaning in pieces])
    weights |= {name: weights[name][ids] for name in weights.keys() & {"bias", "decoder.weight"}}
    made.heads[WRITER] = StoredHead(weights | {"ids": ids, "offsets": torch.zeros(len(ids), made.width)})
    return LabelSet(pieces=pieces)


def _uses(made: Conversion) -> dict[str, Use]:
    """The family's, and what Chiasm's own task names stand for."""
    uses = dict(made.uses)
    if classifiers := [use for use in uses.values() if _classifies(made.heads[use.head])]:
        uses[Classify.name] = classifiers[0]
    if "captioning" in uses:
        uses[Generate.name] = uses["captioning"]
    if Match.head in made.heads:
        uses.setdefault(Retrieval.name, Use(Match.head))
    return uses


def _classifies(head: StoredHead) -> bool:
    return head.shape is not None and head.shape.reads in ("summary", "answers") and head.shape.outputs > 1


def _rename(made: Conversion, old: str, new: str) -> None:
    head = made.heads.pop(old)
    if new in made.heads:
        made.heads[f"pretraining-{new}"] = made.heads[new]
    made.heads[new] = head


def _with_two_classes(head: StoredHead) -> StoredHead:
    """A lone score becomes the log-odds of class 1."""
    assert head.shape is not None
    if head.shape.outputs == 2:
        return head
    padded = {
        "weight": F.pad(head.weights["weight"], (0, 0, 1, 0)),
        "bias": F.pad(head.weights["bias"], (1, 0)),
    }
    return replace(head, weights=head.weights | padded, shape=head.shape.model_copy(update={"outputs": 2}))
