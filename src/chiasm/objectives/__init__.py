"""One file for each objective: its corruption, head and loss. These are the ones `--objectives` takes."""

from chiasm.objectives.base import Objective
from chiasm.objectives.contrast import Contrast
from chiasm.objectives.masked_words import MaskedWords
from chiasm.objectives.match import Match, TwoCaptionMatch

OBJECTIVES: dict[str, type[Objective]] = {
    each.name: each for each in (Contrast, MaskedWords, Match, TwoCaptionMatch)
}
