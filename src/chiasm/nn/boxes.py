"""Boxes as [..., 4] tensors of x1, y1, x2, y2 in fractions of a photo. All of these broadcast."""

import torch
from torch import Tensor
from torch.nn import functional as F

_TINY = 1e-9
_SAME_THING, _VOTES = 0.5, 0.6  # in IoU
_SPREAD = 0.3  # of a thing's size: how far from its middle a candidate still stands for it


def area(boxes: Tensor) -> Tensor:
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def overlap(first: Tensor, second: Tensor) -> Tensor:
    return area(
        torch.cat([first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])], -1)
    )


def iou(first: Tensor, second: Tensor) -> Tensor:
    shared = overlap(first, second)
    return shared / (area(first) + area(second) - shared).clamp(min=_TINY)


def moved(boxes: Tensor, outputs: Tensor) -> Tensor:
    """An edge moves little at first, as a region's should, and far with ease, as a patch's must."""
    return boxes + 0.1 * outputs * (1 + outputs.abs())


def box_error(guesses: Tensor, truth: Tensor) -> Tensor:
    """DETR's: generalised IoU, and the distance between the edges."""
    around = torch.cat(
        [guesses[..., :2].minimum(truth[..., :2]), guesses[..., 2:].maximum(truth[..., 2:])], -1
    )
    union = area(guesses) + area(truth) - overlap(guesses, truth)
    return 2 - iou(guesses, truth) - union / area(around).clamp(min=_TINY) + (guesses - truth).abs().sum(-1)


def pooling(boxes: Tensor, tokens: Tensor) -> Tensor:
    """[..., K, 4], [..., T, 4] -> [..., K, T] shares: of the one region that fits a box, or its patches."""
    fits = iou(boxes[..., None, :], tokens[..., None, :, :])
    return F.normalize((fits / fits.amax(-1, keepdim=True).clamp(min=_TINY)) ** 4, p=1, dim=-1)


def affinity(candidates: Tensor, things: Tensor) -> Tensor:
    """[..., K, 4], [..., G, 4] -> [..., K, G]: how well each candidate stands for each thing, 1 at best.

    Among regions that is the one that overlaps most, and among patches those near the thing's middle.
    """
    candidates, things = candidates[..., None, :], things[..., None, :, :]
    apart = (candidates[..., :2] + candidates[..., 2:] - things[..., :2] - things[..., 2:]) / 2
    sides = (things[..., 2:] - things[..., :2]).maximum(candidates[..., 2:] - candidates[..., :2])
    fits = iou(candidates, things) * (-(apart / (_SPREAD * sides.clamp(min=1e-3))).square().sum(-1) / 2).exp()
    return (fits / fits.amax(-2, keepdim=True).clamp(min=_TINY)) ** 2


def distinct(
    boxes: Tensor, chances: Tensor, count: int, merges: Tensor | bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """[N, K, 4], [N, K] -> each row's `count` likeliest things: a candidate, a box and a chance.

    Where a row `merges` [N, 1], boxes of one thing pool their chances and vote on its edges. A chance is 0
    where none is left.
    """
    found, rows = [], torch.arange(len(boxes), device=boxes.device)
    for _ in range(count):
        best = chances.argmax(1)
        fits = (iou(boxes[rows, best, None], boxes) * merges).index_put((rows, best), chances.new_ones(()))
        votes = F.normalize(chances * (fits >= _VOTES), p=1, eps=1e-30)
        found.append((best, (votes[..., None] * boxes).sum(1), (chances * (fits >= _SAME_THING)).sum(1)))
        chances = chances * (fits < _SAME_THING)
    best, voted, pooled = (torch.stack(each, 1) for each in zip(*found, strict=True))
    order = rows[:, None], pooled.argsort(dim=1, descending=True, stable=True)
    return best[order], voted[order], pooled[order]
