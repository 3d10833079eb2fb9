"""Photos beside the words that describe them, for a first guess at the region projection.

From a random projection, matching sits near chance for a long time, because no single weight relates a
word to a region. A text encoder already attends between like tokens, so regions that start out like
their words give it something to work with from the first step.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, spread
from chiasm.encoders.projection import StandardisedLinear
from chiasm.nn.packing import starts_of
from chiasm.nn.ridge import ridge

_MOST_PHOTOS = 20_000
ALIGNED_LENGTH = 1.3


@torch.no_grad()
def align(appearance: StandardisedLinear, captions: Corpus, word_table: Tensor) -> None:
    """Make each photo land near its captions' words, and a little larger than a word.

    Where the projection is wider than the words, its first outputs are fitted.
    """
    features, directions = caption_directions(captions, word_table)
    features = features.view(len(features), appearance.in_features, -1).mean(2)  # over a grid's sub-cells
    features = (features - appearance.mean) * appearance.scale
    weight = ridge(features, directions)[: appearance.out_features]
    if (length := (features @ weight.T).norm(dim=1).mean()) > 0:
        appearance.weight[: len(weight)] = weight * ALIGNED_LENGTH * word_table.norm(dim=1).mean() / length


def caption_directions(corpus: Corpus, word_table: Tensor) -> tuple[Tensor, Tensor]:
    """For each photo: its regions' mean features [N, F], and its captions as a unit vector [N, W]."""
    photos = spread(corpus.rows_of_photo, _MOST_PHOTOS)
    bags = [np.concatenate([corpus.sentences[row][0] for row in rows]) for rows in photos]
    in_photos = np.bincount(np.concatenate([np.unique(bag) for bag in bags]), minlength=len(word_table))
    rarity = np.log((len(bags) + 1) / (in_photos + 1), dtype=np.float32)  # "a" says nothing of a photo
    words, starts = np.concatenate(bags), starts_of(np.array([len(bag) for bag in bags]))
    directions = F.embedding_bag(
        torch.from_numpy(words).long(),
        word_table,
        torch.from_numpy(starts),
        mode="sum",
        per_sample_weights=torch.from_numpy(rarity[words]),
    )
    regions = (corpus.store.photo(corpus.digests[rows[0]][0]) for rows in photos)
    features = torch.stack([torch.from_numpy(each.features).mean(0, dtype=torch.float32) for each in regions])
    return features, F.normalize(directions)
