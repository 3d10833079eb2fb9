"""One file for each system. Listing it here offers it to `--model` and enrols it in the tests."""

from chiasm.models.base import Model
from chiasm.models.chiasm import Chiasm
from chiasm.models.siglip import Siglip
from chiasm.models.visualbert import VisualBert

MODELS: dict[str, type[Model]] = {"chiasm": Chiasm, "siglip": Siglip, "visualbert": VisualBert}
