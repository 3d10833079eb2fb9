"""A photo's subject-predicate-object triples, ranked; or whether a given one holds."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from chiasm.config import Settings
from chiasm.console import progress
from chiasm.data.columns import Needs
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus
from chiasm.errors import DataError, suggest
from chiasm.metrics.relations import Triple, relation_recall
from chiasm.models.network import Network
from chiasm.nn.boxes import distinct
from chiasm.nn.hardware import full_precision
from chiasm.objectives.base import Objective
from chiasm.objectives.triples import RelationHead, Sight, Triples
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, some_of_each

_MOST_TRIPLES, _MOST_THINGS, _MOST_GIVEN = 100, 16, 100

_T = TypeVar("_T")


class Relations(Task):
    name = "relation"
    needs = Needs(required=("image", "relations"), optional=("boxes",), welcome=("triple",), sizes=True)
    reads_text_tower = False
    batch_sizes = 32, 32
    validation_note = (
        "A triple is right if its three names are, and both its boxes overlap the true ones by half. "
        "The checkpoint with the best mean of R@50 and the precision of a photo's first triple is kept."
    )
    most_validation_rows = 1000

    @classmethod
    def labels_in(cls, rows: Sequence[Row]) -> LabelSet:
        relations = [each for row in rows for each in row.truth.relations or ()]
        names = sorted({name for each in relations for name in (each.subject, each.object)})
        return LabelSet(names=names, predicates=sorted({each.predicate for each in relations}))

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        if not any(row.truth.relations for row in rows):
            raise DataError("No training row has a relation.")

    def all_objectives(self) -> list[Objective]:
        return [Triples(self.settings, self.labels)]

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        found = self._each(network, corpus, self._ranked)
        ranked = [
            [Triple(tuple(each.values())[:3], each["subject_box"], each["object_box"]) for each in own]
            for own in found
        ]
        truth = [[Triple(each[:3], *each[3:]) for each in row.truth.relations or ()] for row in corpus.rows]
        right = [
            relation_recall([own[:1]], [true])["r50"] > 0 for own, true in zip(ranked, truth, strict=True)
        ]
        scores = relation_recall(ranked, truth) | {
            "precision_at_1": 100 * sum(right) / max(sum(map(bool, truth)), 1)
        }
        exhibits = [
            Exhibit(
                right[row],
                "",
                [(corpus.digests[row][0], "")],
                [
                    (name, "; ".join(" ".join(map(str, t.labels)) for t in own[row][:4]))
                    for name, own in (("True", truth), ("Found", ranked))
                ],
            )
            for row in some_of_each(right, corpus)
        ]
        is_finite = np.isfinite([each["confidence"] for own in found for each in own]).all()
        return Assessment(
            scores, (scores["r50"] + scores["precision_at_1"]) / 200 if is_finite else np.nan, exhibits
        )

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        def answer(head: RelationHead, sight: Sight) -> Prediction:
            if sight.row.example.question.triple:
                return self._verdict(head, sight)
            ranked = self._ranked(head, sight)
            return {"relations": ranked, "confidence": ranked[0]["confidence"] if ranked else 0.0}

        return self._each(network, corpus, answer)

    def _each(
        self, network: Network, corpus: Corpus, answer: Callable[[RelationHead, Sight], _T]
    ) -> list[_T]:
        objective, answers = Triples(self.settings, self.labels), []
        head = cast(RelationHead, network.heads[objective.head])
        with network.inferring(), progress("Relating", len(corpus)) as bar:
            for pairs in network.batches(objective.pair(corpus.own_pairs(), corpus, [])[0]):
                batch, targets = objective.mask(
                    network.fusion, network.fusion.batch_of(corpus, pairs), pairs, corpus, []
                )
                encoded = network(batch)
                with full_precision(encoded.visuals):
                    answers += [answer(head, sight) for sight in objective.sights(encoded, targets)]
                bar.advance(len(pairs))
        return answers

    def _ranked(self, head: RelationHead, sight: Sight) -> list[Prediction]:
        boxes, chances = _things(head, sight)
        sure, classes = chances.max(1)
        scores = (sure[:, None] * sure).fill_diagonal_(0)[..., None] * head.predicates(
            sight, boxes, classes
        ).sigmoid()
        best, places = scores.flatten().topk(min(_MOST_TRIPLES, scores.numel()))
        names, pixels = [self.labels.names[number] for number in classes.tolist()], _in_pixels(sight, boxes)
        return [
            {"subject": names[s], "predicate": self.labels.predicates[p], "object": names[o]}
            | {"subject_box": pixels[s], "object_box": pixels[o], "confidence": score}
            for score, s, o, p in zip(
                best.tolist(), *np.unravel_index(places.tolist(), scores.shape), strict=True
            )
            if score != 0
        ]

    def _verdict(self, head: RelationHead, sight: Sight) -> Prediction:
        """By the two things that fit it best, whatever else each might rather be."""
        triple, known = (
            sight.row.example.question.triple,
            (self.labels.names, self.labels.predicates, self.labels.names),
        )
        for name, names in zip(triple, known, strict=True):
            if name not in names:
                return {"error": f"this run never learnt {name!r}. {suggest(name, names)}"}
        subject, predicate, other = (names.index(name) for name, names in zip(triple, known, strict=True))
        boxes, chances = _things(head, sight)
        count = len(boxes)
        classes = torch.tensor([subject, other], device=boxes.device).repeat_interleave(count)
        holds = head.predicates(sight, boxes.repeat(2, 1), classes)[:count, count:, predicate].sigmoid()
        scores = (chances[:, subject, None] * chances[:, other]).fill_diagonal_(0) * holds
        score, (s, o), pixels = (
            float(scores.max()),
            divmod(int(scores.argmax()), count),
            _in_pixels(sight, boxes),
        )
        verdict = {
            "holds": score > 0.5,
            "confidence": max(score, 1 - score),
            "score": score,
            "triple": list(triple),
        }
        return verdict | {"subject_box": pixels[s], "object_box": pixels[o]}


def _things(head: RelationHead, sight: Sight) -> tuple[Tensor, Tensor]:
    """[N, 4] boxes and [N, classes] chances. A row's own boxes are taken to show something."""
    logits, boxes = head.things(sight)
    classes, something = logits[:, :-1].softmax(1), 1 - logits.softmax(1)[:, -1]
    if sight.is_given:
        kept = something.topk(min(_MOST_GIVEN, len(boxes))).indices
        return boxes[kept], classes[kept]
    [best], [voted], [pooled] = distinct(
        boxes.clamp(0, 1)[None], something[None], min(_MOST_THINGS, len(boxes))
    )
    return voted, classes[best] * pooled.clamp(max=1)[:, None]


def _in_pixels(sight: Sight, boxes: Tensor) -> list[list[float]]:
    return sight.row.example.pictures[0].in_pixels(boxes.cpu().numpy())
