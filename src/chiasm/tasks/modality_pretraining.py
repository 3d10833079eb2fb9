"""Pre-training on rows that have any of the five modalities."""

from collections.abc import Sequence
from dataclasses import replace

from chiasm.config import Settings
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.examples import Row
from chiasm.data.rows import modalities_in
from chiasm.encoders.corpus import Corpus
from chiasm.errors import SettingsError, listing
from chiasm.models.network import Network
from chiasm.objectives import OBJECTIVES
from chiasm.objectives.base import FusionObjective
from chiasm.objectives.masked_words import MaskedWords
from chiasm.objectives.modality_contrast import ModalityContrast
from chiasm.objectives.writing import Captioning
from chiasm.tasks import gauges
from chiasm.tasks.base import Assessment, Scores
from chiasm.tasks.pretraining import Pretraining
from chiasm.tasks.subset_retrieval import SubsetRetrieval, can_contrast


class ModalityPretraining(Pretraining):
    needs = Needs(optional=INPUT_ROLES)
    text_describes_photo = False

    @property
    def validation_passes(self) -> int:
        return 5

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        cls.require_use(rows, settings.objectives or ())

    @classmethod
    def usable(cls, names: Sequence[str], rows: Sequence[Row]) -> list[str]:
        had = modalities_in(rows)
        has_pairs = len({row.example.text for row in rows if row.example.is_pair}) > 1

        def has_input(name: str) -> bool:
            role = OBJECTIVES[name].learns_from
            return role in had if role else can_contrast(rows) if name == ModalityContrast.name else has_pairs

        return list(filter(has_input, names))

    @classmethod
    def require_use(cls, rows: Sequence[Row], names: Sequence[str]) -> None:
        if idle := [name for name in names if name not in cls.usable(names, rows)]:
            raise SettingsError(
                f"{idle[0]} cannot learn from these rows, which have: {listing(modalities_in(rows))}."
            )

    def fit(self, network: Network, training: Corpus, validation: Corpus) -> bool:
        if any(row.example.is_pair for row in training.rows):  # Some objectives choose by these vectors.
            network.body.space.fit(training.paired)
        return False

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        """Those that are about a text and its photo are gauged on the rows that have both."""
        objectives, has_pairs = self.objectives(), any(row.example.is_pair for row in corpus.rows)
        on_pairs = [
            each
            for each in objectives
            if each.needs != "modalities"
            and (each.learns_from is None or (has_pairs and isinstance(each, MaskedWords | Captioning)))
        ]
        others = [each for each in objectives if isinstance(each, FusionObjective) and each not in on_pairs]
        others = [each for each in others if each.name != ModalityContrast.name or can_contrast(corpus.rows)]
        parts = self.gauge_pairs(network, corpus.paired, on_pairs) if has_pairs else []
        with network.inferring():
            if others:
                parts.append(gauges.gauge_losses(network, corpus, others))
            parts.append(gauges.gauge_weights(network, corpus))
        retrieval = SubsetRetrieval(self.settings, self.labels, self.offers).validate(network, corpus, start)
        return Assessment.joined([*parts, replace(retrieval, merit=0.0)])
