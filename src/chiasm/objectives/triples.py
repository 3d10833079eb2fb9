"""Relations: what each candidate is and where its edges lie, and then what each two things have to do."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.data.examples import Row
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.network import Network
from chiasm.nn import boxes as geometry
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import to_device
from chiasm.objectives.base import FusionObjective, Generators, Targets

_MOST_THINGS = 48  # of a photo's, in training; their pairs cost the square


class Sight:
    """One photo's visual states, and the candidates: the row's own boxes, or else the tokens'."""

    def __init__(self, row: Row, states: Tensor, boxes: Tensor) -> None:
        self.row, self.states, self.boxes = row, states.float(), boxes
        given = [row.example.pictures[0].in_fractions(box) for box in row.example.question.boxes]
        self.is_given, self.candidates = bool(given), boxes.new_tensor(given) if given else boxes

    def at(self, boxes: Tensor) -> Tensor:
        return geometry.pooling(boxes, self.boxes) @ self.states


class RelationHead(nn.Module):
    def __init__(self, model: FusionModel, classes: int, predicates: int) -> None:
        super().__init__()
        seen, width = model.visual_width, min(model.visual_width, 256)
        self.rate_share = 1.0 if width < 128 else 3.0
        self.of_thing = nn.Sequential(
            nn.Linear(seen + 4, width), nn.GELU(), nn.Linear(width, classes + 1 + 4)
        )
        self.classes = nn.Embedding(classes, width)
        self.of_side, self.of_layout = nn.Linear(seen + width, 2 * width), nn.Linear(14, width)
        self.of_pair = nn.Sequential(
            nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, predicates)
        )
        self.of_pair[-1].get_parameter("bias").data.fill_(-np.log(predicates + 1))

    def things(self, sight: Sight) -> tuple[Tensor, Tensor]:
        """[K, classes + 1] logits, the last for nothing; and [K, 4] boxes. A row's own boxes stay."""
        states = sight.at(sight.candidates) if sight.is_given else sight.states
        logits, moves = self.of_thing(torch.cat([states, sight.candidates], 1)).tensor_split([-4], 1)
        return logits, geometry.moved(sight.candidates, moves * (not sight.is_given))

    def predicates(self, sight: Sight, boxes: Tensor, classes: Tensor) -> Tensor:
        """[N, N, predicates] logits, for each subject and object."""
        subjects, objects = self.of_side(torch.cat([sight.at(boxes), self.classes(classes)], 1)).chunk(2, 1)
        first, second = torch.broadcast_tensors(boxes[:, None], boxes)
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.02)
        apart = ((second - first) / sides.repeat(1, 2)[:, None]).asinh()
        covered = [
            geometry.overlap(first, second) / geometry.area(each).clamp(min=1e-6) for each in (first, second)
        ]
        layout = torch.cat([first, second, 2 * apart, torch.stack(covered, 2)], 2)
        return self.of_pair(subjects[:, None] + objects + self.of_layout(layout))


class Triples(FusionObjective):
    name = head = "relation"
    needs_labels = True

    def new_head(self, model: Model) -> nn.Module:
        assert isinstance(model, FusionModel)
        return RelationHead(model, len(self.labels.names), len(self.labels.predicates))

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], None]:
        return [Pair(p.text, p.photo, digests=corpus.digests[p.photo][:1]) for p in pairs], None

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        targets = Targets(np.zeros(len(pairs)), details=[corpus.rows[pair.text] for pair in pairs])
        return batch.reading(visuals=np.arange(len(batch.visuals.picks))), targets

    def sights(self, encoded: Encoded, targets: Targets) -> Iterator[Sight]:
        visuals = encoded.batch.visuals
        boxes = to_device(visuals.boxes[visuals.picks], encoded.visuals.device).float()
        states, of_sets = (each.split(visuals.lengths.tolist()) for each in (encoded.visuals, boxes))
        return (
            Sight(row, states[n], of_sets[n]) for row, n in zip(targets.details, visuals.sets, strict=True)
        )

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        head, total = cast(RelationHead, network.heads[self.head]), 0 * encoded.visuals.sum()
        with full_precision(total):  # A photo with no relation may only be one that nobody marked.
            return sum(
                (self._of_photo(head, s) for s in self.sights(encoded, targets) if s.row.truth.relations),
                total,
            )

    def _of_photo(self, head: RelationHead, sight: Sight) -> Tensor:
        picture, device = sight.row.example.pictures[0], sight.boxes.device
        things: dict[tuple[str, tuple[float, ...]], int] = {}
        marked = [
            (
                things.setdefault((each.subject, each.subject_box), len(things)),
                things.setdefault((each.object, each.object_box), len(things)),
                self.labels.predicates.index(each.predicate),
            )
            for each in sight.row.truth.relations or ()
            if len(things) < _MOST_THINGS
        ]
        boxes = sight.boxes.new_tensor([picture.in_fractions(box) for _, box in things])  # type: ignore[arg-type]
        classes = torch.tensor([self.labels.numbers[name] for name, _ in things], device=device)

        logits, refined = head.things(sight)
        weights, nearest = geometry.affinity(sight.candidates, boxes).max(1)
        logs = logits.log_softmax(1)
        of_class = -(weights * logs.gather(1, classes[nearest, None])[:, 0] + (1 - weights) * logs[:, -1])
        of_things = (
            of_class + weights * geometry.box_error(refined, boxes[nearest])
        ).sum() / weights.sum().clamp(min=1)

        guesses = head.predicates(sight, boxes, classes)
        truth = torch.zeros_like(guesses).index_put_(
            tuple(torch.tensor(marked, device=device).T), guesses.new_ones(())
        )
        losses = F.binary_cross_entropy_with_logits(guesses, truth, reduction="none").sum(2)
        return of_things + (losses.sum() - losses.trace()) / len(marked)
