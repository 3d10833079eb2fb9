"""The head that finds a phrase in a photo, on any model's visual tokens.

phrase x tokens -> evidence -> laid on a map -> convolutions -+-> each candidate's logit, and the moves of
                       +--------------------------------------+   its four edges
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.patches import cell_boxes
from chiasm.models.base import FusionModel
from chiasm.nn import boxes as geometry
from chiasm.nn.dropout import dropout
from chiasm.nn.packing import Tokens, padded, positions_of, to_device

_HEADS = 8
_DILATIONS = (1, 2, 4)


class Locator(nn.Module):
    def __init__(self, model: FusionModel) -> None:
        super().__init__()
        shape = model.architecture
        width, is_tiny = min(shape.stack.width, 256), shape.stack.width < 128
        channels, self.side = (16, 6) if is_tiny else (32, 14)
        if shape.towers and shape.towers.pixels.fit != "flexible":  # The map is then the patches themselves.
            self.side = shape.towers.pixels.size // shape.towers.pixels.patch
        self.rate_share = 1.0 if is_tiny else 3.0  # It is new, on layers that may be pretrained.
        self.dropout_rate = shape.dropout
        self.see, self.ask = nn.Linear(model.visual_width, width), nn.Linear(shape.stack.width, width)
        self.of_token, self.of_phrase = nn.Linear(width, width + channels), nn.Linear(width, width + channels)
        self.of_likeness = nn.Linear(_HEADS, channels, bias=False)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation) for dilation in _DILATIONS
        )
        self.of_box, self.mix = nn.Linear(4, channels), nn.Linear(channels, channels)
        self.out = nn.Linear(channels, 5)
        nn.init.normal_(self.out.weight, std=0.02)
        nn.init.zeros_(self.out.bias)

    def forward(
        self, phrases: Tensor, photos: np.ndarray, tokens: Tokens, boxes: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[P, W] phrases, each about one of the `photos`, whose tokens have [photos, T, 4] `boxes`.

        Returns [P, K] logits and [P, K, 4] boxes for the [P, K, 4] `candidates`. Padding has no area.
        """
        evidence = self._evidence(phrases, photos, tokens)  # [P, T, 1 + C]
        cells = to_device(cell_boxes(self.side, self.side, with_whole=False), boxes.device).float()
        on_map = all(
            each.shape[1] == len(cells) and bool((each == cells).all()) for each in (boxes, candidates)
        )
        if on_map:
            own, laid = evidence, evidence[..., 1:]
        else:
            of_phrases = boxes[to_device(photos, boxes.device)]
            own = geometry.pooling(candidates, of_phrases) @ evidence
            # A cell takes most from the smallest regions that cover it.
            covers = geometry.overlap(cells[:, None], boxes[:, None]) / geometry.area(boxes)[:, None].clamp(
                min=1e-6
            )
            laid = F.normalize(covers, p=1, dim=2)[to_device(photos, boxes.device)] @ evidence[..., 1:]
        around = laid.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)  # [P, C, side, side]
        for convolution in self.convolutions:
            around = around + F.gelu(convolution(around))
        around = around.permute(0, 2, 3, 1).flatten(1, 2)
        if not on_map:
            around = F.normalize(geometry.overlap(candidates[:, :, None], cells), p=1, dim=2) @ around
        outputs = self.out(F.gelu(self.mix(own[..., 1:] + around) + self.of_box(candidates))).float()
        return own[..., 0] + outputs[..., 0], geometry.moved(candidates, outputs[..., 1:])

    def _evidence(self, phrases: Tensor, photos: np.ndarray, tokens: Tokens) -> Tensor:
        """The first channel is the plain likeness, which goes straight to the logit: it learns soonest."""
        rate, width = self.dropout_rate * self.training, self.see.out_features
        seen = self.of_token(dropout(F.gelu(self.see(tokens.values)), rate))
        keys, looks = padded(Tokens(seen, tokens.lengths))[0].tensor_split([width], 2)  # [photos, T, ...]
        queries, wants = self.of_phrase(dropout(F.gelu(self.ask(phrases)), rate)).tensor_split([width], 1)
        keys, queries = F.layer_norm(keys, [width]), F.layer_norm(queries, [width]) * width**-0.5
        # A photo's phrases meet one copy of its keys.
        counts, ranks = np.bincount(photos, minlength=len(keys)), np.empty_like(photos)
        ranks[np.argsort(photos, kind="stable")] = positions_of(counts)
        places = to_device(photos, keys.device), to_device(ranks, keys.device)
        by_photo = queries.new_zeros(len(keys), int(counts.max()), width).index_put(places, queries)
        likeness = torch.einsum("sphd,sthd->spth", *(t.unflatten(2, (_HEADS, -1)) for t in (by_photo, keys)))
        likeness = likeness[places]  # [P, T, heads]
        mixed = F.gelu(self.of_likeness(likeness) + looks.index_select(0, places[0]) + wants[:, None])
        return torch.cat([likeness.sum(2, keepdim=True), mixed], 2)
