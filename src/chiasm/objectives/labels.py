"""A row's labels, from the fusion layers' summary and from the towers' vectors."""

import copy
from collections import Counter
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.config import Settings
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import WORDS, Corpus, Pair
from chiasm.models.base import Model
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.calibration import calibrate
from chiasm.nn.minimise import minimise
from chiasm.nn.packing import to_device
from chiasm.objectives.base import (
    FusionObjective,
    Generators,
    Objective,
    Targets,
    VectorObjective,
    summary_head,
)
from chiasm.objectives.probe import Probe

_HIDDEN_SHARE = 0.1  # of the rows lose their photos, and as many their words, or each other modality
# Each penalty, with how far the likeness to the labels' names still counts; see `ProbeInputs.likeness`.
# Few rows need both. Left to the fit, the likeness comes to count for too much.
_FITS = {10.0: (1.0, 0.5, 1.0), 1.0: (0.4, 0.5, 1.0), 0.1: (0.2, 0.5, 1.0)}
_HIDDEN_WEIGHT = 0.25  # of a copy with an input hidden, beside a whole row
_MOST_FITTED_ROWS, _LEAST_ROWS_OF_LABEL = 8000, 2
# For each penalty. Many rows and classes get fewer, so that the fit stays within seconds.
_MOST_ITERATIONS, _LEAST_ITERATIONS, _MOST_LOGITS = 50, 8, 50_000_000


class _Labelled(Objective):
    needs_labels = True

    def __init__(self, settings: Settings, labels: LabelSet, hides_inputs: bool = True) -> None:
        super().__init__(settings, labels)
        self.hides_inputs = hides_inputs

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        """Hiding an input now and then teaches the model to do without it."""
        if self.hides_inputs:
            pairs = [_hide(pair, corpus, rng) for pair, rng in zip(pairs, rngs, strict=True)]
        return pairs, Targets(self.labels.targets([corpus.rows[pair.text] for pair in pairs]))

    def loss_sum(self, logits: Tensor, truth: Tensor) -> Tensor:
        loss = F.binary_cross_entropy_with_logits if self.labels.several else F.cross_entropy
        return loss(logits, truth.float(), reduction="sum")


class SummaryLabels(_Labelled, FusionObjective):
    name = head = "classify"

    def new_head(self, model: Model) -> nn.Module:
        head = summary_head(model, len(self.labels.names))
        if "towers" in model.offers:  # Silent until trained, or the blend could take its noise for a signal.
            head.weight.data.zero_()
        if self.labels.several:  # Most labels are absent from most rows.
            head.bias.data.copy_(torch.tensor(self.labels.shares).logit(1e-4))
        return head

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        return self.loss_sum(network.heads[self.head](encoded), targets.beside(encoded.summary))


class VectorLabels(_Labelled, VectorObjective):
    name = head = "probe"

    def new_head(self, model: Model) -> nn.Module:
        return Probe(model, len(self.labels.names))

    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        self.probe(network).name_classes(network, corpus, self.labels.names)

    def loss(self, network: Network, vectors: Vectors, targets: Tensor) -> Tensor:
        return self.loss_sum(self.probe(network)(vectors), targets) / len(targets)

    def probe(self, network: Network) -> Probe:
        return cast(Probe, network.heads[self.head])

    def fit(self, network: Network, training: Corpus, validation: Corpus) -> None:
        """Logistic regression to the end, at the penalty that does best on the validation rows."""
        probe, rng = self.probe(network), np.random.default_rng(0)
        rows = _rows_to_fit(training, rng)
        whole = network.vectors(training, rows)
        probe.fit_inputs(whole, training.tower_texts)
        # Each row in full, and some once more with an input hidden.
        hidden = [_hide(Pair(row, row), training, rng).hidden for row in rows.tolist()]
        copies = np.flatnonzero([len(each) for each in hidden])
        inputs = probe.inputs(
            Vectors.joined([whole, whole.at(copies).without([hidden[at] for at in copies])])
        )
        truth = self.labels.targets([training.rows[row] for row in (*rows, *rows[copies])])
        targets = to_device(truth, network.body.device)
        held_out = probe.inputs(network.vectors(validation))
        held_out_truth = torch.from_numpy(self.labels.matrix(validation.rows)[:, : len(self.labels.names)])
        fits, iterations = [], min(max(_MOST_LOGITS // truth.size, _LEAST_ITERATIONS), _MOST_ITERATIONS)
        for penalty, likeness in _FITS.items():  # Each starts from the last one's solution.
            probe.likeness_weight.copy_(torch.tensor(likeness))

            def loss_of(penalty: float = penalty) -> Tensor:
                logits, split = probe.logits(inputs), [len(rows), len(copies)]
                of_whole, of_copies = map(self.loss_sum, logits.split(split), targets.split(split))
                return (of_whole + _HIDDEN_WEIGHT * of_copies + penalty * probe.size()) / len(rows)

            minimise(loss_of, list(probe.parameters()), iterations)
            with torch.no_grad():
                logits = probe.logits(held_out).cpu()[..., None]
            loss = calibrate(logits, held_out_truth, exclusive=not self.labels.several).loss
            fits.append((loss, copy.deepcopy(probe.state_dict())))
        probe.load_state_dict(min(fits, key=lambda fit: fit[0])[1])


def _rows_to_fit(corpus: Corpus, rng: np.random.Generator) -> np.ndarray:
    """A random sample, but for a few rows of each label, which a rare one might otherwise lack."""
    met = Counter[str]()

    def is_plenty(row: int) -> bool:
        met.update(labels := corpus.rows[row].labels)
        return all(met[label] > _LEAST_ROWS_OF_LABEL for label in labels)

    return np.sort(sorted(rng.permutation(len(corpus)).tolist(), key=is_plenty)[:_MOST_FITTED_ROWS])


def _hide(pair: Pair, corpus: Corpus, rng: np.random.Generator) -> Pair:
    if corpus.store.extractor.clip_rules:
        had = corpus.rows[pair.text].example.modalities
        hidden = tuple(role for role in had if rng.random() < _HIDDEN_SHARE)
        return pair if hidden == had else replace(pair, hidden=hidden)
    if (draw := rng.random()) < 2 * _HIDDEN_SHARE and corpus.has_words(pair) and corpus.photos_of(pair):
        return replace(pair, hidden=("image",) if draw < _HIDDEN_SHARE else WORDS)
    return pair
