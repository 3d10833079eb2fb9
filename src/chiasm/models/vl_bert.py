"""VL-BERT (Su et al., 2020, arXiv:1908.08530): every element sums a token, a look, a segment and a position.

word   = its row   + norm(v of the whole image) + segment 0 or 1 + 0 .. T - 1
region = [IMG]     + norm(v of the region)      + segment 2      + T
[END]  = a vector                               + segment 2      + T + 1
v = ReLU(linear(sines of the box, appearance))
"""

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.encoders.alignment import ALIGNED_LENGTH
from chiasm.encoders.projection import StandardisedLinear
from chiasm.models.base import Architecture, Origin
from chiasm.models.batch import Batch, Encoded, Visuals
from chiasm.models.bert_based import BertBased
from chiasm.nn.blocks import initialise
from chiasm.nn.continuation import Continuation
from chiasm.nn.memory import remember
from chiasm.nn.packing import Tokens, owners_of, starts_of, to_device

_WAVES = 256
# In a fitted start, v lies this many of its deviations above the ReLU's corner.
_HEADROOM = 3.0


class VlBert(BertBased):
    default_objectives = ("masked-whole-words", "masked-region-distribution")
    segment_count = 3
    ties_mentions = True
    averages_regions = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        width, eps = architecture.stack.width, architecture.stack.norm_eps
        self.appearance.dropout_rate = architecture.dropout
        self.geometry = StandardisedLinear(8 * _WAVES, width, architecture.dropout)
        self.text_look_norm, self.region_look_norm = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.image_token, self.end_token, self.hidden_token, self.no_photo = (
            nn.Parameter(0.02 * torch.randn(width)) for _ in range(4)
        )
        self.hidden_appearance = nn.Parameter(torch.zeros(width))  # The original's mask vector, projected.
        self.apply(initialise)

    @classmethod
    def configure(cls, architecture: Architecture, settings: Settings) -> Architecture:
        """The regions and [END] take the two positions after the text."""
        most = min(architecture.max_text_tokens, architecture.positions - 2)
        return architecture.model_copy(update={"max_text_tokens": most})

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        super().start_from(origin)
        # As published, both gains start at 0, and the model is blind until they have grown.
        self.text_look_norm.weight.zero_()
        self.region_look_norm.weight.fill_(
            0 if origin.plain else ALIGNED_LENGTH * float(self.words.weight.std())
        )
        if origin.weights and not origin.plain:
            self.segments.weight[2] = self.segments.weight[0]
            self.image_token.zero_()

    @torch.no_grad()
    def start_seeing(self, origin: Origin) -> None:
        super().start_seeing(origin)
        if origin.photos and not origin.plain:
            boxes = torch.from_numpy(np.concatenate([photo.boxes for photo in origin.photos]))
            self.geometry.fit(box_waves(boxes).numpy())
        if origin.aligned:  # The norm removes the lift, so the fitted map passes the ReLU whole.
            self.geometry.weight.mul_(0.25)
            self.appearance.bias.fill_(_HEADROOM * ALIGNED_LENGTH * float(self.words.weight.std()))

    def asking(self, sentences: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return *sentences, np.array([self.architecture.special.mask])

    def embed_visuals(self, visuals: Visuals) -> Tensor:
        geometry = self.geometry(box_waves(to_device(visuals.boxes, self.device)))
        return torch.relu(self.appearance_of(visuals, self.hidden_appearance) + self.pick(geometry, visuals))

    def added_to_words(self, after: Continuation) -> Tensor:
        return after.of_prefix(self.text_look_norm)

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        whole_images = np.where(visuals.lengths > 0, starts_of(visuals.lengths), len(visuals.values))
        looks_at = whole_images[owners_of(words.lengths)]
        looks_at[batch.mentions[:, 0]] = batch.mentions[:, 1]  # A word that names a region looks at that.
        looks = self.text_look_norm(torch.cat([visuals.values, self.no_photo[None]]))
        text = words.values + looks.index_select(0, to_device(looks_at, self.device))
        if batch.is_prefix:
            wholes = Tokens(looks[to_device(whole_images, self.device)], np.ones_like(whole_images))
            remember(self.text_look_norm, wholes.values, wholes)

        # After a text that is still being written, its length would tell where it ends.
        after = (
            np.full_like(words.lengths, self.architecture.max_text_tokens) if batch.causal else words.lengths
        )
        regions = (
            self.hide(self.image_token.expand_as(visuals.values), batch.visuals, self.hidden_token)
            + self.region_look_norm(visuals.values)
            + self.look_up(self.positions, np.repeat(after, visuals.lengths))
            + self.segments.weight[2]
        )
        ends = self.end_token + self.look_up(self.positions, after + 1) + self.segments.weight[2]
        parts = (
            Tokens(text, words.lengths),
            Tokens(regions, visuals.lengths),
            Tokens(ends, np.ones_like(after)),
        )
        return self.one_stream(batch, *(self.normed(part, self.embedding_norm) for part in parts))


def box_waves(boxes: Tensor) -> Tensor:
    """[R, 4] corners -> [R, 2048]: sines, then cosines, of the centre's x and y, the width and the height."""
    boxes = boxes.float()
    numbers = 100 * torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
    angles = numbers[..., None] / 1000 ** (torch.arange(_WAVES, device=boxes.device) / _WAVES)
    return torch.cat([angles.sin(), angles.cos()], 2).flatten(1)
