"""Packed tokens regrouped for attention: sequences of like length, padded only within their group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chiasm.nn.packing import owners_of, positions_of, starts_of, to_device


@dataclass(frozen=True)
class _Indices:
    """Over rows of one head's width, so that one gather both pads and transposes."""

    to_slots: Tensor  # the packed row behind each slot
    to_rows: Tensor  # the slot of each packed row
    filler: Tensor  # the slots that are padding
    spare: Tensor  # the packed rows past the last sequence; see `round_rows`


class Layout:
    """`groups[g]` lists the sequences that are padded to `sizes[g]` together."""

    def __init__(
        self, lengths: np.ndarray, groups: list[np.ndarray], sizes: list[int], device: torch.device
    ) -> None:
        self.lengths, self.groups, self.sizes, self.device = lengths, groups, sizes, device
        starts = starts_of(lengths)
        # Filler repeats the sequence's last token: any finite value will do, as it is masked or dropped.
        self.tokens = [  # [G, L] for each group
            np.minimum(starts[group, None] + np.arange(size), (starts + lengths)[group, None] - 1).clip(0)
            for group, size in zip(groups, sizes, strict=True)
        ]
        self._indices: dict[tuple[int, int, int], _Indices] = {}

    def spread(self, packed: Tensor, parts: int, heads: int) -> list[list[Tensor]]:
        """[T, parts * W] -> for each group, `parts` tensors [G, H, L, D].

        The caller must see to it that filler slots get no gradient.
        """
        indices = self._index(parts, heads, len(packed))
        head_width = packed.shape[1] // (parts * heads)
        slots = _Gather.apply(
            packed.reshape(-1, head_width), indices.to_slots, indices.to_rows, indices.spare
        )
        pieces = iter(slots.split([tokens.size * heads for tokens in self.tokens for _ in range(parts)]))
        return [
            [next(pieces).view(len(group), heads, size, head_width) for _ in range(parts)]
            for group, size in zip(self.groups, self.sizes, strict=True)
        ]

    def pack(self, grouped: list[Tensor], rows: int) -> Tensor:
        """[G, H, L, D] for each group -> [rows, W]. Spare rows must get no gradient."""
        _, heads, _, head_width = grouped[0].shape
        indices = self._index(1, heads, rows)
        pieces = [piece.reshape(-1, head_width) for piece in grouped]
        slots = torch.cat(pieces) if pieces[1:] else pieces[0]
        return _Gather.apply(slots, indices.to_rows, indices.to_slots, indices.filler).view(rows, -1)

    def _index(self, parts: int, heads: int, rows: int) -> _Indices:
        """Built once and shared by all layers. The host works per token, the device per head."""
        if (parts, heads, rows) in self._indices:
            return self._indices[parts, heads, rows]
        part = torch.arange(parts, device=self.device)
        head = torch.arange(heads, device=self.device)
        to_slots, offset = [], 0
        first, part_step, head_step = np.zeros((3, len(self.lengths)), np.int64)
        for group, size, tokens in zip(self.groups, self.sizes, self.tokens, strict=True):
            token = to_device(tokens, self.device)[None, :, None, :]
            to_slots.append(((token * parts + part.view(-1, 1, 1, 1)) * heads + head[:, None]).flatten())
            first[group] = offset + np.arange(len(group)) * heads * size
            part_step[group], head_step[group] = tokens.size * heads, size
            offset += parts * heads * tokens.size

        def slots_of(counts: np.ndarray, skipping: np.ndarray | int) -> Tensor:
            """[N * parts * H] slots of `counts[b]` places in each sequence."""
            owner = owners_of(counts)
            steps = [(first + skipping)[owner] + positions_of(counts), part_step[owner], head_step[owner]]
            base, by_part, by_head = to_device(np.stack(steps), self.device)[..., None, None]
            return (base + by_part * part[:, None] + by_head * head).flatten()

        to_rows = slots_of(self.lengths, 0)
        spare = torch.arange(len(to_rows), rows * parts * heads, device=self.device)
        filler = slots_of(head_step - self.lengths, self.lengths)
        to_rows = torch.cat([to_rows, torch.zeros_like(spare)])
        self._indices[parts, heads, rows] = _Indices(torch.cat(to_slots), to_rows, filler, spare)
        return self._indices[parts, heads, rows]


class _Gather(torch.autograd.Function):
    """A gather whose gradient is a gather too, where autograd would scatter-add, slowly."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor, unread: Tensor) -> Tensor:
        ctx.inverse, ctx.unread = inverse, unread
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.index_select(0, ctx.inverse).index_fill_(0, ctx.unread, 0), None, None, None
