"""A row's label or labels, from any of the modalities that it has."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from chiasm.config import MODALITIES, Settings
from chiasm.console import log
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.data.rows import modalities_in
from chiasm.encoders.corpus import WORDS, Corpus, Hidden, sentences_of
from chiasm.errors import DataError
from chiasm.metrics.classification import accuracy, calibration_error, macro_f1, micro_f1
from chiasm.metrics.groups import consistency
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.calibration import calibrate
from chiasm.objectives.base import Objective
from chiasm.objectives.labels import SummaryLabels, VectorLabels
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, some_of_each

_LABELS_IN_PREDICTION = 10
_ROWS_AT_ONCE, _LOGITS_AT_ONCE = 2048, 1 << 25
_BALANCES = (0.0, 0.25, 0.5, 1.0)
_SEPARATORS = "|;,，；、"


class Classify(Task):
    name = "classify"
    needs = Needs(required=("label",), optional=INPUT_ROLES, welcome=("set",))
    scored_by: ClassVar[tuple[str, ...]] = ("set",)
    batch_sizes = 128, 32
    guarded_scores = ("accuracy",)
    validation_note = (
        "Of the checkpoints with at least the start's accuracy, the one with the lowest loss is kept."
    )
    most_validation_rows = 4000

    @classmethod
    def labels_in(cls, rows: Sequence[Row]) -> LabelSet:
        return LabelSet.of(rows)

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        if len({row.labels for row in rows}) < 2:
            same = ", ".join(map(repr, rows[0].labels)) or "[]"
            raise DataError(f"Every training row has the label {same}. A classifier needs two or more.")
        if odd := [row for row in rows if len(row.labels) != 1]:
            log.info(
                f"{len(odd):,} of {len(rows):,} rows have no label or several, first {odd[0].place}, "
                "so each answer will be a list of labels."
            )
        names, spellings = cls.labels_in(rows).names, dict[str, str]()
        for label in names:
            if (
                other := spellings.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
            ) != label:
                log.warning(f"The labels {other!r} and {label!r} look alike, but count as two classes.")
        known = set(names)
        for label in names:
            if (mark := re.search(f"[{_SEPARATORS}]", label)) and label[: mark.start()].strip() in known:
                log.warning(f"{label!r} counts as one label. If it is several, pass --separator '{mark[0]}'.")
                break

    @property
    def hides_inputs(self) -> bool:
        return "towers" in self.offers or super().hides_inputs  # The others train as they were published.

    def all_objectives(self) -> list[Objective]:
        return [kind(self.settings, self.labels, self.hides_inputs) for kind in (VectorLabels, SummaryLabels)]

    @property
    def validation_passes(self) -> int:
        return 3

    def fit(self, network: Network, training: Corpus, validation: Corpus) -> bool:
        if "towers" in self.offers:
            VectorLabels(self.settings, self.labels).fit(network, training, validation)
        return "towers" in self.offers

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        truth = self.labels.matrix(corpus.rows)
        if start:
            logits, vectors = self._tune(network, corpus, start)
        else:
            logits = self._logits(network, corpus, vectors := self._vectors(network, corpus))
        scores, parts = self._scores(network, logits, corpus.rows), {}
        for role, hidden in self._ablations(corpus).items():
            having = [n for n, row in enumerate(corpus.rows) if role in row.example.modalities]
            some = corpus.part(having) if "modalities" in self.offers else corpus
            parts[f"{role}_only"] = self._scores(
                network, self._logits(network, some, vectors, hidden), some.rows
            )
        # On few rows the loss tells checkpoints apart far more surely than a count of errors does.
        chances = self._chances(logits - self._lift_in_logits(network)).double()
        known = torch.from_numpy(truth[:, : chances.shape[1]])
        of_truth = chances.where(known, 1 - chances if self.labels.several else 1)
        loss = -float(of_truth.clamp(min=1e-6).log().sum()) / max(int(known.sum()), 1)
        answers = self._answers(network, logits)
        right = [self._is_right(row, answer) for row, answer in zip(corpus.rows, answers, strict=True)]
        exhibits = [
            self._exhibit(corpus, row, answers[row], right[row]) for row in some_of_each(right, corpus)
        ]
        return Assessment(scores, -loss, exhibits, parts)

    def evaluate(self, network: Network, corpus: Corpus) -> Scores:
        logits = self._logits(network, corpus, self._vectors(network, corpus))
        return self._scores(network, logits, corpus.rows)

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        return list(self._predictions(network, corpus))

    def _predictions(self, network: Network, corpus: Corpus) -> Iterator[Prediction]:
        """In parts: a leaderboard's questions times thousands of answers would take gigabytes."""
        rows, step = range(len(corpus)), _LOGITS_AT_ONCE // len(self.labels.names)
        for start in rows[::step]:
            some = corpus.part(rows[start : start + step]) if len(corpus) > step else corpus
            yield from self._answers(network, self._logits(network, some, self._vectors(network, some)))

    def _ablations(self, corpus: Corpus) -> dict[str, Hidden]:
        """What to hide, to leave each input alone."""
        if "modalities" in self.offers:
            had = modalities_in(corpus.rows)
            return {role: tuple(each for each in MODALITIES if each != role) for role in had if had[1:]}
        return (
            {"text": ("image",), "image": WORDS} if any(corpus.digests) and corpus.texts_to_extract() else {}
        )

    def _tune(self, network: Network, corpus: Corpus, start: Scores) -> tuple[Tensor, Vectors | None]:
        """In turn: the share of the towers' training, the branches' weights, the lift for rare classes."""
        space, blend, exclusive = network.body.space, network.blend, not self.labels.several
        known = torch.from_numpy(self.labels.matrix(corpus.rows)[:, : len(self.labels.names)])
        fused = {"fusion": _by_fusion(network, corpus)} if "fusion" in self.offers else {}
        tried = []
        for share in space.shares:
            space.share.fill_(share)
            vectors = self._vectors(network, corpus)
            branches = fused | ({"towers": _by_towers(network, vectors)} if vectors else {})
            stacked = torch.stack(list(branches.values()), 2)
            tried.append((calibrate(stacked, known, exclusive), share, stacked, vectors))
        fitted, share, stacked, vectors = min(tried, key=lambda each: each[0].loss)
        space.share.fill_(share)
        logits = stacked @ torch.tensor(fitted.weights) + fitted.shift

        def merit(balance: float) -> tuple[bool, float]:
            blend.set(balance=balance)
            scores = self._scores(network, logits + self._lift(balance) * exclusive, corpus.rows)
            return self.holds(scores, start), scores["accuracy"] + scores.get("macro_f1", 0)

        balance, scale = max(_BALANCES, key=merit), 1.0
        if exclusive and balance:  # The lift is part of the logits, so their chances need setting anew.
            logits = logits + self._lift(balance)
            [scale] = calibrate(logits[..., None], known, exclusive).weights
        weights = {name: scale * weight for name, weight in zip(branches, fitted.weights, strict=True)}
        blend.set(**weights, shift=fitted.shift, balance=balance * scale)
        return scale * logits, vectors

    def _vectors(self, network: Network, corpus: Corpus) -> Vectors | None:
        return network.vectors(corpus) if "towers" in self.offers else None

    def _logits(
        self, network: Network, corpus: Corpus, vectors: Vectors | None, hidden: Hidden = ()
    ) -> Tensor:
        blend = network.blend
        logits = self.offsets(network).repeat(len(corpus), 1)
        if vectors:
            logits += float(blend.towers) * _by_towers(network, vectors.without([hidden] * len(corpus)))
        if blend.fusion:
            logits += float(blend.fusion) * _by_fusion(network, corpus, hidden)
        return logits

    def offsets(self, network: Network) -> Tensor:
        """[classes]: what the blend adds to the branches' weighed logits."""
        return self._lift_in_logits(network) + float(network.blend.shift)

    def thresholds(self, network: Network) -> Tensor:
        """[classes]: the logit past which each of several labels is chosen."""
        return -self._lift(float(network.blend.balance))

    def _lift(self, balance: float) -> Tensor:
        """[classes] to add to the logits, more for rare ones (Menon et al., 2021, arXiv:2007.07314)."""
        shares = torch.tensor(self.labels.shares)
        return -balance * (shares.logit(1e-6).clamp(max=0) if self.labels.several else shares.log())

    def _lift_in_logits(self, network: Network) -> Tensor:
        return self._lift(0.0 if self.labels.several else float(network.blend.balance))

    def _chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.labels.several else logits.softmax(1)

    def _decide(self, network: Network, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """[N, classes] of bool, and [N] chances that a row's answer is wholly right."""
        chances = self._chances(logits).numpy()
        if not self.labels.several:
            return np.arange(logits.shape[1]) == chances.argmax(1)[:, None], chances.max(1)
        # Here the lift lowers a rare label's threshold, and leaves its chance as it is.
        chosen = (logits > self.thresholds(network)).numpy()
        return chosen, np.where(chosen, chances, 1 - chances).prod(1)

    def _scores(self, network: Network, logits: Tensor, rows: Sequence[Row]) -> Scores:
        truth, (chosen, confidence) = self.labels.matrix(rows), self._decide(network, logits)
        chosen = np.pad(chosen, [(0, 0), (0, truth.shape[1] - chosen.shape[1])])
        scores = {"accuracy": accuracy(truth, chosen), "macro_f1": macro_f1(truth, chosen)}
        if self.labels.several:
            scores["micro_f1"] = micro_f1(truth, chosen)
        if all(row.set for row in rows):
            scores["consistency"] = consistency((truth == chosen).all(1), (row.set for row in rows))
        return scores | {"calibration_error": calibration_error(confidence, (truth == chosen).all(1))}

    def _answers(self, network: Network, logits: Tensor) -> list[Prediction]:
        names, (chosen, confidence) = self.labels.names, self._decide(network, logits)
        top = self._chances(logits).topk(min(_LABELS_IN_PREDICTION, len(names)))
        answers = []
        for marks, sure, chances, numbers in zip(
            chosen, confidence.tolist(), top.values.tolist(), top.indices.tolist(), strict=True
        ):
            labels = [names[number] for number in np.flatnonzero(marks)]
            ranked = [{"label": names[n], "confidence": c} for n, c in zip(numbers, chances, strict=True)]
            answers.append(
                {"label": labels if self.labels.several else labels[0], "confidence": sure, "top": ranked}
            )
        return answers

    def _is_right(self, row: Row, answer: Prediction) -> bool:
        return _as_tuple(answer["label"]) == row.labels

    def _exhibit(self, corpus: Corpus, row: int, answer: Prediction, right: bool) -> Exhibit:
        example, truth = corpus.rows[row].example, corpus.rows[row].labels or corpus.rows[row].truth.answers
        predicted = f"{', '.join(_as_tuple(answer['label'])) or 'none'} ({answer['confidence']:.0%})"
        files = (clip for clip in example.clips if not clip.is_track)
        clips = [f"{clip.role}: {clip.source.name}" for clip in files if isinstance(clip.source, Path)]
        return Exhibit(
            right,
            " | ".join(filter(None, [*sentences_of(example), *clips])),
            [(digest, "") for digest in corpus.digests[row]],
            [("Label", ", ".join(dict.fromkeys(truth)) or "none"), ("Predicted", predicted)],
        )


@torch.no_grad()
def _by_towers(network: Network, vectors: Vectors) -> Tensor:
    rows, probe = np.arange(len(vectors.words)), network.heads[VectorLabels.head]
    return torch.cat([probe(vectors.at(rows[at : at + _ROWS_AT_ONCE])).cpu() for at in rows[::_ROWS_AT_ONCE]])


def _by_fusion(network: Network, corpus: Corpus, hidden: Hidden = ()) -> Tensor:
    return network.read_by_photo(network.heads[SummaryLabels.head], corpus, corpus.own_pairs(hidden))


def _as_tuple(label: str | list[str]) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else tuple(label)
