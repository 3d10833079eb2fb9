"""One file for each system. Listing it here offers it to `--model` and enrols it in the tests."""

from chiasm.models.base import Model
from chiasm.models.chiasm import Chiasm
from chiasm.models.oscar import Oscar
from chiasm.models.scale import Scale
from chiasm.models.siglip import Siglip
from chiasm.models.soho import Soho
from chiasm.models.vilbert import Vilbert
from chiasm.models.visualbert import VisualBert
from chiasm.models.vl_bert import VlBert

MODELS: dict[str, type[Model]] = {
    "chiasm": Chiasm,
    "siglip": Siglip,
    "visualbert": VisualBert,
    "vl-bert": VlBert,
    "vilbert": Vilbert,
    "oscar": Oscar,
    "soho": Soho,
    "scale": Scale,
}
