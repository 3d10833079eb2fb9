"""One file for each objective: its corruption, head and loss. These are the ones `--objectives` takes."""

from chiasm.objectives.aligned_masks import AlignedMasks
from chiasm.objectives.base import Objective
from chiasm.objectives.contrast import Contrast, GlobalContrast
from chiasm.objectives.masked_clips import MaskedAudio, MaskedFrames
from chiasm.objectives.masked_entities import MaskedEntities
from chiasm.objectives.masked_entries import MaskedEntries
from chiasm.objectives.masked_regions import RegionClass, RegionDistribution, RegionFeatures
from chiasm.objectives.masked_words import MaskedSpans, MaskedWholeWords, MaskedWords, SequenceToSequence
from chiasm.objectives.match import HardMatch, Match, TwoCaptionMatch
from chiasm.objectives.modality_contrast import ModalityContrast
from chiasm.objectives.polluted_triple import PollutedTriple, ThreeWayTriple
from chiasm.objectives.word_patch import WordPatchAlignment
from chiasm.objectives.writing import Captioning

# In the order in which they act on a batch, whatever the order that a user names them in.
_ALL: tuple[type[Objective], ...] = (
    *(Contrast, GlobalContrast),
    *(Match, HardMatch, TwoCaptionMatch, PollutedTriple, ThreeWayTriple),
    *(MaskedWords, MaskedWholeWords, MaskedSpans, AlignedMasks, SequenceToSequence, Captioning),
    *(RegionClass, RegionDistribution, RegionFeatures, MaskedEntries, WordPatchAlignment),
    *(MaskedEntities, MaskedFrames, MaskedAudio, ModalityContrast),
)
OBJECTIVES: dict[str, type[Objective]] = {each.name: each for each in _ALL}
