"""Grounding: which candidate a phrase names, and where that thing's edges lie."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.locator import Locator
from chiasm.models.mentions import word_rows
from chiasm.models.network import Network
from chiasm.nn import boxes as geometry
from chiasm.nn.packing import Tokens, starts_of, to_device
from chiasm.objectives.base import FusionObjective, Generators, Targets

_BOX_WEIGHT = 2.0
_LEAST_AFFINITY = 0.02


@dataclass(frozen=True)
class Asked:
    """A batch's phrases. Boxes are in fractions, and padded with ones that have no area."""

    words: list[np.ndarray]  # each phrase's rows in the batch
    photos: np.ndarray  # [P]: its set of photos
    boxes: np.ndarray  # [sets, T, 4] of the tokens
    candidates: np.ndarray  # [P, K, 4]
    truth: np.ndarray  # [P, G, 4]


class Phrases(FusionObjective):
    name = "grounding"
    head = "locator"  # A converted checkpoint's own grounding head is of another form.

    def new_head(self, model: Model) -> nn.Module:
        assert isinstance(model, FusionModel)
        return Locator(model)

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], None]:
        return sharing_passes(corpus, [pair.text for pair in pairs]), None

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        """One term for each row of each pair's `asking`, in that order."""
        visuals, end = batch.visuals, corpus.tokenizer.special.end
        of_sets = np.split(visuals.boxes[visuals.picks], starts_of(visuals.lengths)[1:])
        words, photos, candidates, truth = [], [], [], []
        for sample, pair in enumerate(pairs):
            rows = [corpus.rows[row] for row in pair.asking]
            text, picture = rows[0].example.text, rows[0].example.pictures[0]
            spans = [row.example.question.span or (0, len(text)) for row in rows]
            for row, pieces in zip(rows, corpus.tokenizer.pieces_of(text, spans), strict=True):
                kept = word_rows(batch, sample, 0, pieces, end)
                # A phrase past the limit has only the sentence as a whole to go by.
                words.append(kept if len(kept) else np.array([batch.words.lengths[:sample].sum()]))
                photos.append(visuals.sets[sample])
                given = [picture.in_fractions(box) for box in row.example.question.boxes]
                candidates.append(given or of_sets[photos[-1]])
                truth.append([picture.in_fractions(box) for box in row.truth.boxes])
        asked = Asked(words, np.array(photos), _padded(of_sets), _padded(candidates), _padded(truth))
        reading = batch.reading(np.concatenate(words), np.arange(len(visuals.picks)))
        return reading, Targets(np.zeros(len(words)), details=asked)

    def locate(self, network: Network, encoded: Encoded, asked: Asked) -> tuple[Tensor, Tensor, Tensor]:
        """[P, K] logits; and [P, K, 4] boxes, refined and as they were."""
        device, counts = encoded.summary.device, np.array([len(each) for each in asked.words])
        rows = to_device(np.searchsorted(encoded.batch.read_words, np.concatenate(asked.words)), device)
        phrases = F.embedding_bag(rows, encoded.words.float(), to_device(starts_of(counts), device))
        tokens, candidates = (
            Tokens(encoded.visuals, encoded.batch.visuals.lengths),
            to_device(asked.candidates, device),
        )
        logits, boxes = network.heads[self.head](
            phrases, asked.photos, tokens, to_device(asked.boxes, device), candidates
        )
        return logits.masked_fill(~candidates.any(2), -1e4), boxes, candidates

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        logits, boxes, candidates = self.locate(network, encoded, targets.details)
        truth = to_device(targets.details.truth, logits.device)
        # A candidate learns the edges of the true box that it stands for. Any of a phrase's boxes will do.
        weights, nearest = geometry.affinity(candidates, truth).max(2)
        phrase, candidate = (weights > _LEAST_AFFINITY).nonzero(as_tuple=True)
        guesses, goals = boxes[phrase, candidate], truth[phrase, nearest[phrase, candidate]]
        shares = F.normalize(weights, p=1)[phrase, candidate]
        # The likeliest should be the one whose refined box is best (Feng et al., 2021, arXiv:2108.07755).
        worth = shares.sqrt() * (0.05 + geometry.iou(guesses.detach(), goals)) ** 3
        wanted = F.normalize(torch.zeros_like(logits).index_put((phrase, candidate), worth), p=1)
        of_choice = F.cross_entropy(logits, wanted, reduction="sum")
        return of_choice + _BOX_WEIGHT * (shares * geometry.box_error(guesses, goals)).sum()


def sharing_passes(corpus: Corpus, rows: Iterable[int]) -> list[Pair]:
    """One pair for all the phrases of a sentence about a photo."""
    asking: dict[object, list[int]] = {}
    for row in rows:
        example = corpus.rows[row].example
        key = corpus.text_numbers[row], corpus.photo_numbers[row], example.tags, example.clips
        asking.setdefault(key, []).append(row)
    return [
        Pair(each[0], each[0], digests=corpus.digests[each[0]][:1], asking=tuple(each))
        for each in asking.values()
    ]


def _padded(lists: Sequence[Any]) -> np.ndarray:
    boxes = np.zeros((len(lists), max(1, *map(len, lists)), 4), np.float32)
    for row, own in zip(boxes, lists, strict=True):
        row[: len(own)] = np.reshape(own, (-1, 4))
    return boxes
