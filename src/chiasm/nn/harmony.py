"""SCALE's self-harmonised weights: how far each of a sample's modalities agrees with each other one."""

from torch import Tensor
from torch.nn import functional as F


def harmonise(vectors: Tensor, present: Tensor) -> Tensor:
    """[B, M, E], 0 where not `present` [B, M] -> [B, M, M]: S times softmax(S), each row of unit length.

    S holds the cosines. The weights carry gradient, and those of an absent modality are 0.
    """
    units = F.normalize(vectors, dim=2)
    scores = units @ units.mT
    return F.normalize(scores * scores.masked_fill(~present[:, None], -1e4).softmax(2), dim=2)
