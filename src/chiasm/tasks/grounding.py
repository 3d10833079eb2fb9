"""The box that a referring expression names, or a phrase within a sentence."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chiasm.console import progress
from chiasm.data.columns import Needs
from chiasm.encoders.corpus import Corpus
from chiasm.metrics.boxes import hit_rank
from chiasm.metrics.ranking import hit_rates
from chiasm.models.network import Network
from chiasm.nn.boxes import distinct
from chiasm.objectives.base import Objective
from chiasm.objectives.phrases import Phrases, sharing_passes
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, some_of_each

_BOXES_IN_PREDICTION = 10


@dataclass(frozen=True)
class Found:
    """For one row. Boxes are in fractions."""

    row: int
    boxes: np.ndarray  # [N, 4], best first
    confidences: np.ndarray  # [N]
    best: int  # the candidate behind the first
    candidates: np.ndarray  # [K, 4], as they were
    refined: np.ndarray  # [K, 4]
    chances: np.ndarray  # [K]


class Grounding(Task):
    name = "grounding"
    needs = Needs(
        required=("image", "text", "target_boxes"), optional=("boxes",), welcome=("span",), sizes=True
    )
    reads_text_tower = False
    draws_by_photo = True
    batch_sizes = 128, 64
    validation_note = (
        "A box is right at an IoU of 0.5 with any of the phrase's. The ceiling is the share of phrases "
        "that some candidate would get right, before refining and after. The best R@1 is kept."
    )
    most_validation_rows = 4000

    def all_objectives(self) -> list[Objective]:
        return [Phrases(self.settings, self.labels)]

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        ranks, firsts = np.zeros((3, len(corpus))), np.zeros((len(corpus), 4))
        for found in self.find(network, corpus):
            row = corpus.rows[found.row]
            truth = [row.example.pictures[0].in_fractions(box) for box in row.truth.boxes]
            ranks[:, found.row] = [
                hit_rank(each, truth) for each in (found.boxes, found.candidates, found.refined)
            ]
            firsts[found.row] = found.boxes[0]
        ceilings = (100 * np.isfinite(ranks[1:]).mean(1)).tolist()
        scores = hit_rates(ranks[0]) | dict(zip(("ceiling", "refined_ceiling"), ceilings, strict=True))
        if not np.isfinite(firsts).all():
            return Assessment(scores, np.nan, [])
        right = (ranks[0] == 1).tolist()
        exhibits = [
            _exhibit(corpus, row, firsts[row].tolist(), right[row]) for row in some_of_each(right, corpus)
        ]
        return Assessment(scores, scores["r1"] / 100, exhibits)

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        answers = {}
        for found in self.find(network, corpus):
            example = corpus.rows[found.row].example
            boxes = example.pictures[0].in_pixels(found.boxes)
            confidences = found.confidences.clip(max=1).tolist()
            answer = {
                "box": boxes[0],
                "confidence": confidences[0],
                "boxes": boxes,
                "confidences": confidences,
            }
            answers[found.row] = answer | ({"candidate": found.best} if example.question.boxes else {})
        return [answers[row] for row in range(len(corpus))]

    def find(self, network: Network, corpus: Corpus) -> Iterator[Found]:
        """Photo by photo."""
        objective = Phrases(self.settings, self.labels)
        passes = sharing_passes(corpus, np.argsort(corpus.photo_numbers, kind="stable").tolist())
        with progress("Grounding", len(passes)) as bar:
            for pairs in network.batches(passes):
                with network.inferring():
                    batch = network.fusion.batch_of(corpus, pairs)
                    batch, targets = objective.mask(network.fusion, batch, pairs, corpus, [])
                    logits, refined, candidates = objective.locate(network, network(batch), targets.details)
                chances, refined = logits.softmax(1), refined.clamp(0, 1)
                rows = [row for pair in pairs for row in pair.asking]
                # A row's own boxes are things apart, however they overlap.
                merges = chances.new_tensor([[not corpus.rows[row].example.question.boxes] for row in rows])
                outputs = (
                    *distinct(refined, chances, _BOXES_IN_PREDICTION, merges),
                    candidates,
                    refined,
                    chances,
                )
                for row, best, boxes, sure, *each in zip(
                    rows, *(t.cpu().numpy() for t in outputs), strict=True
                ):
                    kept, is_real = max(int((sure > 0).sum()), 1), each[0].any(1)
                    yield Found(row, boxes[:kept], sure[:kept], int(best[0]), *(a[is_real] for a in each))
                bar.advance(len(pairs))


def _exhibit(corpus: Corpus, row: int, box: list[float], right: bool) -> Exhibit:
    example, digest = corpus.rows[row].example, corpus.digests[row][0]
    truth = list(example.pictures[0].in_fractions(corpus.rows[row].truth.boxes[0]))
    notes = [("Phrase", example.text[slice(*span)])] if (span := example.question.span) else []
    return Exhibit(
        right, example.text, [(digest, "")], notes, [(digest, "True", truth), (digest, "Found", box)]
    )
