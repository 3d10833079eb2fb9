"""Find a text's photo and a photo's texts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chiasm.config import Settings
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.examples import Row
from chiasm.encoders.corpus import Corpus, Pair, spread
from chiasm.errors import DataError
from chiasm.metrics.retrieval import recalls
from chiasm.models.network import Network
from chiasm.nn.calibration import calibrate
from chiasm.objectives.base import Objective
from chiasm.objectives.contrast import Contrast
from chiasm.objectives.match import Match, match_scores
from chiasm.objectives.popularity import handicaps, popularity_of
from chiasm.objectives.ranking import Ranking
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, match_prediction, some_of_each
from chiasm.tasks.shortlist import Shortlist, draw_up, rerank
from chiasm.tasks.subsets import embed_sides, label_precisions

_FUSION_WEIGHTS = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0)  # beside the towers' 1
_MOST_CALIBRATION_ROWS = 1000


class Retrieval(Task):
    name = "retrieval"
    needs = Needs(required=("image", "text"))
    scored_by = ("label",)
    text_describes_photo = True
    guarded_scores = ("t2i_r1", "i2t_r1")
    validation_note = (
        "Recall is among these rows' own photos and texts, so it falls as there are more of them. "
        "The blend and the checkpoint with the best mean reciprocal rank are kept."
    )
    most_validation_rows = 5000

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        require_variety(rows)

    def all_objectives(self) -> list[Objective]:
        return [Contrast(self.settings, self.labels), Ranking(self.settings, self.labels)]

    @property
    def validation_passes(self) -> int:
        return self.settings.candidates if "fusion" in self.offers else 1

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        shortlists = self._tune(network, corpus, start) if start else self._shortlists(network, corpus)
        weights = float(network.blend.towers), float(network.blend.fusion)
        ranks = [each.ranks(*weights) for each in shortlists]
        scores = _recalls(ranks)
        parts = {"vectors_only": _recalls([each.ranks() for each in shortlists])}
        exhibits = _exhibits(corpus, shortlists[0], weights)
        merit = _merit(ranks) if np.isfinite(shortlists[0].scores(*weights)).all() else np.nan
        return Assessment(scores, merit, exhibits, parts if Match.head in network.heads else {})

    def evaluate(self, network: Network, corpus: Corpus) -> Scores:
        scores = self.validate(network, corpus).scores
        if (corpus.label_numbers >= 0).any():
            scores |= label_precisions(corpus, *embed_sides(network, corpus, INPUT_ROLES, INPUT_ROLES))
        return scores | {"photos": len(corpus.first_rows_of_photos)}

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        logits = _blended(network, corpus, corpus.own_pairs()) + float(network.blend.shift)
        return list(map(match_prediction, logits.double().sigmoid().tolist()))

    def _shortlists(self, network: Network, corpus: Corpus) -> list[Shortlist]:
        # A converted checkpoint has no vectors to draw a shortlist up with, so it scores every pair.
        candidates = self.settings.candidates if network.body.space.is_fitted else len(corpus)
        shortlists = draw_up(network, corpus, network.vectors(corpus), candidates)
        return rerank(network, corpus, shortlists) if network.blend.fusion else shortlists

    def refresh(self, network: Network, training: Corpus) -> None:
        if popularity := popularity_of(network):
            popularity.remember(network, training)

    def calibrate(self, network: Network, corpus: Corpus) -> None:
        """On as many wrong pairs as true ones, so that a chance is at even odds."""
        rng, rows = np.random.default_rng(0), spread(range(len(corpus)), _MOST_CALIBRATION_ROWS)
        pairs = [Pair(text, row) for row in rows for text in (row, corpus.wrong_text(row, rng))]
        truth = torch.tensor([[corpus.belongs(pair.text, pair.photo)] for pair in pairs])
        if not truth.all():
            fitted = calibrate(_blended(network, corpus, pairs)[:, None, None], truth, exclusive=False)
            blend, [slope] = network.blend, fitted.weights
            blend.set(
                towers=slope * float(blend.towers), fusion=slope * float(blend.fusion), shift=fitted.shift
            )

    def _tune(self, network: Network, corpus: Corpus, start: Scores) -> list[Shortlist]:
        """In turn: the towers' share and the photos' handicaps, the fusion's weight, the scale of the sum."""

        def worth(shortlists: list[Shortlist], *weights: float) -> tuple[bool, float]:
            ranks = [each.ranks(*weights) for each in shortlists]
            return self.holds(_recalls(ranks), start), _merit(ranks)

        space, popularity, tried = network.body.space, popularity_of(network), {}

        def choose(share: float, handicap: float) -> None:
            space.share.fill_(share)
            if popularity:
                popularity.weight.fill_(handicap)

        for share in space.shares:
            choose(share, 0)
            vectors = network.vectors(corpus)
            for handicap in popularity.weights if popularity else (0.0,):
                choose(share, handicap)
                tried[share, handicap] = draw_up(network, corpus, vectors, self.settings.candidates)
        choose(*(best := max(tried, key=lambda choice: worth(tried[choice]))))
        shortlists, towers, fusion = tried[best], 1.0, 0.0
        if Match.head in network.heads:
            shortlists = rerank(network, corpus, shortlists)
            if "towers" in self.offers:
                fusion = max(_FUSION_WEIGHTS, key=lambda weight: worth(shortlists, 1.0, weight))
            else:  # The model is judged alone: its vectors only draw up the shortlist.
                towers, fusion = 0.0, 1.0
        network.blend.set(towers=towers, fusion=fusion, shift=0)
        self.calibrate(network, corpus)
        return shortlists


def require_variety(rows: Sequence[Row]) -> None:
    """Matching needs wrong pairs to learn from."""
    if len({row.example.text for row in rows}) < 2:
        raise DataError("Every training row has the same text, so there is no wrong pair to learn from.")


def _blended(network: Network, corpus: Corpus, pairs: list[Pair]) -> Tensor:
    logits, blend = torch.zeros(len(pairs)), network.blend
    if blend.towers:
        vectors = network.vectors(corpus)
        texts, photos = torch.tensor([(pair.text, pair.photo) for pair in pairs]).T
        cosines = (vectors.texts[texts] * vectors.photos[photos]).sum(1) - handicaps(network, vectors.photos)[
            photos
        ]
        logits += (blend.towers * network.body.space.logits(cosines)).detach().cpu()
    if blend.fusion:
        logits += float(blend.fusion) * match_scores(
            network.read_by_photo(network.heads[Match.head], corpus, pairs)
        )
    return logits


def _recalls(ranks: list[np.ndarray]) -> Scores:
    return recalls(ranks[0], "t2i_") | recalls(ranks[1], "i2t_")


def _merit(ranks: list[np.ndarray]) -> float:
    return float(np.mean(1 / (1 + np.concatenate(ranks))))


def _exhibits(corpus: Corpus, shortlist: Shortlist, weights: tuple[float, float]) -> list[Exhibit]:
    ranks = shortlist.ranks(*weights)
    wrong_scores = np.where(shortlist.relevant, -np.inf, shortlist.scores(*weights))
    exhibits = []
    for row in some_of_each((ranks == 0).tolist(), corpus):
        photos = [(digest, "Its photo") for digest in corpus.digests[row]]
        if ranks[row]:
            chosen = shortlist.photos[row, wrong_scores[row].argmax()]
            photos += [(digest, "Chosen") for digest in corpus.digests[chosen]]
        notes = [("Rank", f"{ranks[row] + 1:,} of {len(corpus.first_rows_of_photos):,}")]
        exhibits.append(Exhibit(bool(ranks[row] == 0), corpus.rows[row].example.text, photos, notes))
    return exhibits
