"""One file for each system. Listing it here offers it to `--model` and enrols it in the tests."""

from chiasm.models.base import FusionModel
from chiasm.models.visualbert import VisualBert

MODELS: dict[str, type[FusionModel]] = {"visualbert": VisualBert}
