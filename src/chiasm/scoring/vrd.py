"""Visual Relationship Detection: recall of the true triples among each photo's first 50 and 100."""

from collections import Counter
from pathlib import Path

from pydantic import StrictStr

from chiasm.data.formats.boxes import Box
from chiasm.data.formats.reading import Record, load_lines
from chiasm.metrics.relations import Triple, relation_recall
from chiasm.scoring.parts import Reference, match_parts, read_examples


class _Relation(Record):
    # A class's number would be read as a name that matches nothing.
    subject: StrictStr
    predicate: StrictStr
    object: StrictStr
    subject_box: Box
    object_box: Box


class _Photo(Reference):
    relations: list[_Relation]

    @property
    def triples(self) -> list[Triple]:
        return [
            Triple((each.subject, each.predicate, each.object), each.subject_box, each.object_box)
            for each in self.relations
        ]


def score(predictions: Path, references: Path) -> dict[str, float]:
    given = [(each.id, each.triples) for _, each in load_lines(predictions, _Photo)]
    everything = read_examples("vrd", references, _Photo)
    photos, ranked = match_parts(predictions, given, everything)
    truth = [each.triples for each in photos]
    truths = {"": truth}
    seen = {triple.labels for each in everything if each.split == "train" for triple in each.triples}
    unseen = [[triple for triple in triples if triple.labels not in seen] for triples in truth]
    if seen and any(unseen):
        truths["zero_shot_"] = unseen
    scores = {
        f"{shot}{kind}{name}": value
        for shot, true in truths.items()
        for kind in ("", "phrase_")
        for name, value in relation_recall(ranked, true, phrases=bool(kind)).items()
    }
    return scores | {"predicates_per_pair": max(map(_most_predicates, ranked))}


def _most_predicates(triples: list[Triple]) -> int:
    """Papers call it k. Allowing more scores higher, so scores compare only at the same k."""
    pairs = Counter((each.labels[::2], each.subject_box, each.object_box) for each in set(triples))
    return max(pairs.values(), default=0)
