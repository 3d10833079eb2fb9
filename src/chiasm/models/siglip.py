"""SigLIP (Zhai et al., 2023, arXiv:2303.15343), and CLIP: two towers that meet only in a dot product.

photo -> linear patches -> blocks -> attention pool (CLIP: class token) -+
                                                                         +-> cosine, scale and bias
text  -> word pieces    -> blocks -> last position, linear --------------+
"""

from typing import Any

from chiasm.config import Settings
from chiasm.data.examples import Row
from chiasm.encoders.corpus import Corpus
from chiasm.models.base import Architecture, Model, Origin
from chiasm.models.sizes import tower_defaults
from chiasm.models.tower_space import TowerSpace


class Siglip(Model):
    offers = frozenset({"towers"})
    default_objectives = ("contrast",)

    space: TowerSpace

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.space = TowerSpace(architecture)

    @classmethod
    def defaults(cls, architecture: Architecture, settings: Settings) -> dict[str, Any]:
        assert architecture.towers is not None
        own_loss = "sigmoid" if architecture.towers.family == "siglip" else "infonce"
        return tower_defaults(architecture.towers, architecture.unfrozen, settings) | {
            "contrast_loss": own_loss
        }

    def start_from(self, origin: Origin) -> None:
        self.space.start_from(origin)

    def cut_rows(self, corpus: Corpus) -> list[Row]:
        room = self.space.shape.words.room
        return [row for row, ids in zip(corpus.rows, corpus.tower_texts, strict=True) if len(ids) > room]
