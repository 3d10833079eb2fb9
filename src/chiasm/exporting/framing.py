"""Bare word pieces, of any length, cut and marked within the graph. A user then needs no rules for text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from chiasm.encoders.tokenizer import SpecialIds
from chiasm.encoders.towers import TextRules
from chiasm.exporting.padding import Padded


@dataclass(frozen=True)
class Framed:
    """[B, L] each, with the padding last."""

    ids: Tensor
    segments: Tensor
    mask: Tensor

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.ids.shape[1]).expand_as(self.ids)

    @property
    def lengths(self) -> Tensor:
        """[B, 1]"""
        return self.mask.sum(1, keepdim=True)


def marks(ids: Sequence[int], beside: Padded, present: Tensor | None = None) -> Padded:
    """The same ids for each row, or for those where [B, 1] `present`."""
    part = Padded.whole(torch.tensor(ids, dtype=torch.long).expand(beside.mask.shape[0], -1))
    return part if present is None else Padded(part.values, part.mask & present)


def frame_for_tower(text: Padded, rules: TextRules) -> Framed:
    """As `TextRules.frame`."""
    parts = [marks(rules.opening, text)] if rules.opening else []
    parts += [_cut(text, rules.room), marks(rules.closing, text)]
    if rules.padding is None:
        return _closed_up([parts], rules.length)
    return _closed_up([[*parts, marks([rules.padding] * rules.length, text)]], rules.length)


def frame_for_fusion(
    sentences: Sequence[tuple[Padded, Tensor]], special: SpecialIds, limit: int, tags: Padded | None = None
) -> Framed:
    """As `frame` and `collate_words`. Each sentence comes with [B, 1] whether a row has it at all."""
    room = limit - 1 - sum(present.long() for _, present in sentences)
    lengths = [sentence.lengths for sentence, _ in sentences]
    segments = []
    for number, (sentence, present) in enumerate(sentences):
        # The sentences take turns at the room, a piece each; the longer goes first, or else the later.
        ahead = [other + (place > number) > lengths[number] for place, other in enumerate(lengths)]
        turn = sum(map(torch.minimum, lengths, (sentence.positions + each for each in ahead)))
        kept = Padded(sentence.values, sentence.mask & (turn < room))
        segments.append([kept, marks([special.end], sentence, present)])
    segments[0].insert(0, marks([special.start], sentences[0][0]))
    if tags:
        tags = _cut(tags, limit - 1 - sum(part.lengths for parts in segments for part in parts))
        segments.append([tags, marks([special.end], tags, tags.filled)])
    return _closed_up(segments, limit)


def _cut(pieces: Padded, most: Tensor | int) -> Padded:
    return Padded(pieces.values, pieces.mask & (pieces.positions < most))


def _closed_up(segments: Sequence[Sequence[Padded]], limit: int) -> Framed:
    """The real tokens of the parts side by side, in no more than `limit` columns."""
    whole = Padded.joined(*(part for parts in segments for part in parts))
    count = whole.mask.shape[1]
    order = torch.arange(count) + count * (~whole.mask).long()
    picks = order.topk(torch.sym_min(count, limit), largest=False).indices
    mask, is_later = whole.mask.gather(1, picks), picks >= sum(part.mask.shape[1] for part in segments[0])
    return Framed(whole.values.gather(1, picks) * mask, is_later.long(), mask)
