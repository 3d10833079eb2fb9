"""The best of a row's own choices: an answer, a rationale, a reply in a dialog, or a path of photos."""

import numpy as np
import torch
from torch import Tensor

from chiasm.data.columns import Needs
from chiasm.encoders.corpus import Corpus
from chiasm.metrics.groups import consistency
from chiasm.metrics.ranking import ndcg, rank_scores, ranks_of
from chiasm.models.network import Network
from chiasm.nn.calibration import calibrate
from chiasm.objectives.base import Objective
from chiasm.objectives.options import Choices
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, some_of_each

_ROWS_AT_ONCE = 256


class Choice(Task):
    name = "choice"
    needs = Needs(
        required=("text", "choices", "label"),
        optional=("image", "context", "table", "boxes", "mentions"),
        welcome=("set", "relevance"),
    )
    scored_by = ("set", "relevance")
    reads_text_tower = False
    draws_by_photo = True
    batch_sizes = 32, 16
    validation_note = "The checkpoint with the best mean reciprocal rank is kept."
    most_validation_rows = 1000

    def all_objectives(self) -> list[Objective]:
        return [Choices(self.settings, self.labels)]

    @property
    def validation_passes(self) -> int:
        return Choices.pairs_per_row

    def calibrate(self, network: Network, corpus: Corpus) -> None:
        network.blend.set(fusion=float(network.blend.fusion) or 1.0)

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        logits, rows = self._logits(network, corpus), corpus.rows
        truth = np.arange(logits.shape[1]) == np.array([row.truth.choice for row in rows])[:, None]
        if start:
            finite = (
                logits.clamp(min=float(logits[logits.isfinite()].min()) - 100)
                if logits.isfinite().any()
                else logits
            )
            network.blend.set(
                fusion=calibrate(finite[..., None], torch.from_numpy(truth), exclusive=True).weights[0]
            )
        # A tie counts against the model, or one that scores all alike could be right by the order.
        places = 1 + (~truth & ~(logits.numpy() < logits.numpy()[truth][:, None])).sum(1)
        right = places == 1
        scores = {"accuracy": 100 * float(right.mean())} | rank_scores(places)
        is_rationale = np.array([bool(row.example.question.context) for row in rows])
        if all(row.set for row in rows) and 0 < is_rationale.mean() < 1:
            scores["accuracy"], scores["qa_r"] = (
                100 * float(right[m].mean()) for m in (~is_rationale, is_rationale)
            )
            scores["q_ar"] = consistency(right, (row.set for row in rows))
        judged = [
            (own, row.truth.relevance) for own, row in zip(logits, rows, strict=True) if row.truth.relevance
        ]
        if judged:
            scores["ndcg"] = float(np.mean([ndcg(ranks_of(own[: len(each)]), each) for own, each in judged]))
        exhibits = [
            _exhibit(corpus, row, logits[row], right[row]) for row in some_of_each(right.tolist(), corpus)
        ]
        return Assessment(scores, np.nan if logits.isnan().any() else scores["mrr"] / 100, exhibits)

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        all_chances = (
            (float(network.blend.fusion) * self._logits(network, corpus).double()).softmax(1).tolist()
        )
        answers = []
        for row, chances in zip(corpus.rows, all_chances, strict=True):
            choices, best = row.example.question.choices, int(np.argmax(chances))
            answers.append(
                {
                    "choice": best,
                    "answer": choices[best],
                    "confidence": chances[best],
                    "chances": chances[: len(choices)],
                }
            )
        return answers

    def _logits(self, network: Network, corpus: Corpus) -> Tensor:
        """[rows, most choices], with -inf past a row's last."""
        objective, counts = (
            Choices(self.settings, self.labels),
            [len(r.example.question.choices) for r in corpus.rows],
        )
        logits = torch.full((len(corpus), max(counts)), -torch.inf)
        for start in range(0, len(corpus), _ROWS_AT_ONCE):
            rows = range(len(corpus))[start : start + _ROWS_AT_ONCE]
            some = objective.logits(
                network, corpus, [objective.options(corpus, r, range(counts[r])) for r in rows]
            )
            logits[start : rows.stop, : some.shape[1]] = some
        return logits


def _exhibit(corpus: Corpus, row: int, logits: Tensor, right: bool) -> Exhibit:
    example, truth = corpus.rows[row].example, corpus.rows[row].truth.choice or 0
    choices = example.question.choices
    notes = [
        (name, choices[n] or f"choice {n}")
        for name, n in (("Label", truth), ("Chosen", int(logits.argmax())))
    ]
    return Exhibit(bool(right), example.text, [(digest, "") for digest in corpus.digests[row][:2]], notes)
