"""Words that name a box, tied to the visual tokens that show it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chiasm.encoders.corpus import Pair
from chiasm.metrics.boxes import iou
from chiasm.models.batch import Batch
from chiasm.nn.packing import starts_of, to_device

_NEARLY_AS_GOOD = 0.7  # of the best overlap. One region stands for a box, or the patches inside it.


def word_rows(batch: Batch, sample: int, sentence: int, pieces: np.ndarray, end: int) -> np.ndarray:
    """Where these pieces of a sample's sentence lie in the batch, but for any that were cut."""
    words = batch.words
    rows = words.lengths[:sample].sum() + np.arange(1, words.lengths[sample])
    rows = rows[words.segments[rows] == sentence]
    return rows[pieces[pieces < np.argmax(words.ids[rows] == end)]]


def with_mentions(batch: Batch, pairs: Sequence[Pair], end: int) -> Batch:
    """Each word's regions are in rising order of overlap."""
    visuals, found = batch.visuals, []
    starts = starts_of(visuals.lengths)
    for sample, (pair, photos) in enumerate(zip(pairs, visuals.sets, strict=True)):
        for sentence, pieces, box in pair.mentions if visuals.lengths[photos] else ():
            fits = iou(box, visuals.shown[photos][0].boxes)[0]
            regions = starts[photos] + np.argsort(fits)[np.sort(fits) >= _NEARLY_AS_GOOD * fits.max()]
            found += [
                (w, region) for w in word_rows(batch, sample, sentence, pieces, end) for region in regions
            ]
    return replace(batch, mentions=np.array(found, np.int64)) if found else batch


def tie(batch: Batch, words: Tensor, regions: Tensor) -> Tensor:
    """[words, W] embeddings, each plus the mean of those of the [regions, W or more] that it names."""
    if not len(batch.mentions):
        return words
    word, region = batch.mentions.T
    shares = to_device(1 / np.bincount(word)[word, None].astype(np.float32), words.device)
    named = regions.index_select(0, to_device(region, words.device))[:, : words.shape[1]] * shares
    return torch.index_add(words, 0, to_device(word, words.device), named)
