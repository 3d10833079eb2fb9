"""Find rows by some of their modalities among others. It is how a model with all five retrieves."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chiasm.config import MODALITIES, Settings
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.examples import Row
from chiasm.data.rows import modalities_in
from chiasm.encoders.corpus import Corpus
from chiasm.errors import DataError, SettingsError
from chiasm.metrics.retrieval import recalls
from chiasm.models.network import Network
from chiasm.nn.calibration import calibrate
from chiasm.objectives.base import Objective
from chiasm.objectives.modality_contrast import ModalityContrast
from chiasm.tasks.base import Assessment, Prediction, Scores, Task, match_prediction
from chiasm.tasks.subsets import Side, embed_sides, label_precisions, own_ranks

_COSINE_SCALE = 10.0


class SubsetRetrieval(Task):
    name = "retrieval"
    needs = Needs(optional=INPUT_ROLES, welcome=("label",))
    scored_by = ("label",)
    validation_note = (
        "Scores are among these rows alone. The checkpoint with the best mAP@10 is kept, or without labels "
        "the one with the best mean reciprocal rank."
    )
    most_validation_rows = 5000

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        if not can_contrast(rows):
            raise DataError("Retrieval is learnt from rows that have two or more modalities, and none has.")

    def all_objectives(self) -> list[Objective]:
        return [ModalityContrast(self.settings, self.labels)]

    @property
    def validation_passes(self) -> int:
        return 2

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        scores, merits, sides = {}, [0.0], None
        query, gallery = self._across(corpus)
        if network.body.aligns and set(query).isdisjoint(gallery):
            sides = embed_sides(network, corpus, query, gallery)
            ranks = [own_ranks(corpus, *sides), own_ranks(corpus, *sides[::-1])]
            if len(ranks[0]):
                prefixes = ("t2i_", "i2t_") if (query, gallery) == (["text"], ["image"]) else ("", "back_")
                scores = recalls(ranks[0], prefixes[0]) | recalls(ranks[1], prefixes[1])
                merits.append(float(np.mean(1 / (1 + np.concatenate(ranks)))))
                if start:
                    _calibrate(network, *sides)
        if (corpus.label_numbers >= 0).any():
            if sides is None or not (self.settings.query or self.settings.gallery):
                sides = embed_sides(network, corpus, *self._by_label(corpus))
            scores |= label_precisions(corpus, *sides)
            merits.append(scores.get("map_at_10", 0.0))
        return Assessment(scores, merits[-1], [])

    def evaluate(self, network: Network, corpus: Corpus) -> Scores:
        if scores := self.validate(network, corpus).scores:
            return scores
        embed_sides(network, corpus, *self._across(corpus))  # It names what the run or the rows lack.
        raise DataError(
            "There is nothing to score: that takes a `label` column, or rows with both a --query and a "
            "--gallery that share no modality."
        )

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        """Whether a row's query and its item belong together."""
        if "modalities" not in self.offers:
            raise SettingsError("This model predicts the match of a text and a photo: leave --query out.")
        alike: dict[tuple[str, ...], list[int]] = {}  # The sides follow from each row's own modalities.
        for number, row in enumerate(corpus.rows):
            alike.setdefault(row.example.modalities, []).append(number)
        answers: dict[int, Prediction] = {}
        for had, rows in alike.items():
            query, gallery = self._across(part := corpus.part(rows))
            if set(query) & set(gallery) or set(had).isdisjoint(query) or set(had).isdisjoint(gallery):
                cause = (
                    f"it has {' and '.join(had)}, and a match is between a --query and a different --gallery"
                )
                answers |= {row: {"error": cause} for row in rows}
                continue
            logits = _logits(*(side.vectors for side in embed_sides(network, part, query, gallery)))
            chances = (float(network.blend.fusion) * logits.double() + float(network.blend.shift)).sigmoid()
            answers |= zip(rows, map(match_prediction, chances.tolist()), strict=True)
        return [answers[row] for row in range(len(corpus))]

    def _across(self, corpus: Corpus) -> tuple[list[str], list[str]]:
        """Unless told otherwise: the text and the image, or else the first modality and the rest."""
        had = modalities_in(corpus.rows)
        query, gallery = self.settings.query, self.settings.gallery
        if not (query or gallery):
            return (["text"], ["image"]) if {"text", "image"} <= set(had) else (had[:1], had[1:] or had)
        return list(query or gallery or ()), list(gallery or query or ())

    def _by_label(self, corpus: Corpus) -> tuple[Sequence[str], Sequence[str]]:
        return (
            self._across(corpus) if self.settings.query or self.settings.gallery else (MODALITIES, MODALITIES)
        )


def can_contrast(rows: Sequence[Row]) -> bool:
    return any(row.example.modalities[1:] for row in rows)


def _of_both(queries: Side, items: Side) -> tuple[np.ndarray, Tensor, Tensor]:
    """The rows that have both sides, and their vectors."""
    rows, *places = np.intersect1d(queries.rows, items.rows, return_indices=True)
    return rows, queries.vectors[torch.from_numpy(places[0])], items.vectors[torch.from_numpy(places[1])]


def _logits(queries: Tensor, items: Tensor) -> Tensor:
    return _COSINE_SCALE * (queries * items).sum(1)


def _calibrate(network: Network, *sides: Side) -> None:
    """On as many wrong pairs as true ones, so that a chance is at even odds."""
    rows, queries, items = _of_both(*sides)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(rows)))
    logits = torch.cat([_logits(queries, items), _logits(queries[order], items[order.roll(1)])])
    fitted = calibrate(
        logits[:, None, None], (torch.arange(len(logits)) < len(rows))[:, None], exclusive=False
    )
    network.blend.set(fusion=fitted.weights[0], shift=fitted.shift)
