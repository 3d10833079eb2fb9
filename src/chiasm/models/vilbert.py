"""ViLBERT (Lu et al., 2019, arXiv:1908.02265): a stream for each modality, joined by co-attention.

words   -> text layers -> [ co-attention -> text layer   ] x n -> ReLU pooler -+
                          [      |                       ]                     +-> product
regions ----------------> [ co-attention -> visual layer ] x n -> ReLU pooler -+
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.encoders.projection import BoxLinear
from chiasm.errors import SettingsError
from chiasm.models.base import Architecture, Origin
from chiasm.models.batch import Batch, Encoded, Visuals
from chiasm.models.bert_based import BertBased
from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import Block, Stack, StackShape, initialise
from chiasm.nn.continuation import Continuation
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import Tokens, join, round_rows, starts_of

_HEADS, _WIDEST = 8, 1024


class Options(BaseModel, frozen=True, extra="forbid"):
    visual: StackShape
    joint_width: int  # of co-attention, and of the summary
    joint_heads: int
    schedule: list[tuple[int, int]]  # the text layer and the visual layer before which each connection runs
    fusion: Literal["mul", "sum"] = "mul"
    task_tokens: int = 0  # as in 12-in-1
    task: int = 0  # the one to use when the batch names none


class Connection(nn.Module):
    """Each stream's queries read the other's keys and values. Both read the states from before it."""

    def __init__(self, text: StackShape, options: Options, dropout_rate: float) -> None:
        super().__init__()
        joint = {"attention_width": options.joint_width, "heads": options.joint_heads}
        self.text, self.visual = (
            Block(shape.model_copy(update=joint), dropout_rate) for shape in (text, options.visual)
        )


class Vilbert(BertBased):
    default_objectives = ("masked-words", "masked-region-distribution", "match")
    own_settings = ("co_attention",)
    averages_regions = True

    def __init__(self, architecture: Architecture) -> None:
        self.options = options = Options(**architecture.options)
        super().__init__(architecture, options.visual)
        text, visual, rate = architecture.stack, options.visual, architecture.dropout
        self.geometry = BoxLinear(visual.width, area=True)
        self.visual_norm = nn.LayerNorm(visual.width, visual.norm_eps)
        self.visual_stack = Stack(visual, rate)
        self.connections = nn.ModuleList(Connection(text, options, rate) for _ in options.schedule)
        self.text_pooler, self.visual_pooler = (
            nn.Linear(s.width, options.joint_width) for s in (text, visual)
        )
        self.task_tokens = nn.Embedding(options.task_tokens, text.width) if options.task_tokens else None
        self.apply(initialise)

    @classmethod
    def configure(cls, architecture: Architecture, settings: Settings) -> Architecture:
        """The published proportions: at base size, 6 connections and a visual stream 1024 wide."""
        if architecture.options:
            return architecture
        text = architecture.stack
        schedule = _schedule(settings.co_attention, text.layers)
        width = min(text.width * 4 // 3 // _HEADS * _HEADS, _WIDEST)
        visual = StackShape(width=width, layers=schedule[-1][1] + 1, heads=_HEADS, inner_width=width)
        options = Options(visual=visual, joint_width=width, joint_heads=_HEADS, schedule=schedule)
        return architecture.model_copy(update={"pooler": False, "options": options.model_dump(mode="json")})

    @property
    def summary_width(self) -> int:
        return self.options.joint_width

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        super().start_from(origin)
        if not (origin.aligned and origin.weights):
            return
        # Regions start near their words, so let like attend to like and hand on what it finds.
        self.geometry.weight.mul_(0.25)
        self.appearance.weight[self.architecture.stack.width :] *= 0.25
        for block in (each for each in self.connections.modules() if isinstance(each, Block)):
            for weight in block.attention.qkv.weight.chunk(3):
                weight.mul_(0.5).add_(torch.eye(*weight.shape))
            out = block.attention.out.weight
            out.mul_(0.25).add_(torch.eye(*out.shape), alpha=0.2)
            block.contract.weight.mul_(0.25)

    def embed_visuals(self, visuals: Visuals) -> Tensor:
        return self.appearance_of(visuals) + self.geometry(self.boxes_of(visuals))

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        device, word_rows = self.device, np.arange(len(words.values))
        if self.task_tokens:
            tasks = np.full_like(words.lengths, self.options.task) if batch.tasks is None else batch.tasks
            words, (_, word_rows) = join(
                [Tokens(self.look_up(self.task_tokens, tasks), np.ones_like(tasks)), words]
            )
        # Attention needs a key, so a sample with no photo gets one token with no features.
        absent = (visuals.lengths == 0).astype(np.int64)
        visuals, (visual_rows, _) = join(
            [visuals, Tokens(self.appearance.bias.expand(absent.sum(), -1), absent)]
        )
        words, visuals = self.normed(words, self.embedding_norm), self.normed(visuals, self.visual_norm)

        of_text, of_visuals = (
            AttentionPlan.within(words.lengths, device, batch.causal),
            AttentionPlan(visuals.lengths, device),
        )
        looking = AttentionPlan(visuals.lengths, device, words.lengths)
        # Words would read their own future back from regions that had seen more than the first token.
        reach = np.ones(len(visuals.values), np.int64) if batch.causal else None
        listening = AttentionPlan(words.lengths, device, visuals.lengths, reach)
        text, seen, done = self.co_attend(
            words.values, visuals.values, (of_text, of_visuals, looking, listening)
        )

        count, first_words = len(words.lengths), word_rows[starts_of(batch.words.lengths)]
        text = self.stack(text, of_text, np.r_[first_words, word_rows[batch.read_words]], start=done[0])
        wanted = np.r_[starts_of(visuals.lengths), visual_rows[batch.read_visuals]]
        seen = self.visual_stack(seen, of_visuals, wanted, start=done[1])
        return Encoded(batch, self.summarise(text[:count], seen[:count]), text[count:], seen[count:])

    def co_attend(
        self, text: Tensor, seen: Tensor, plans: Sequence[AttentionPlan]
    ) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Both streams after the last connection, and how many of their own layers they have passed."""
        of_text, of_visuals, looking, listening = plans
        text, seen, done = round_rows(text), round_rows(seen), (0, 0)
        for before, connection in zip(self.options.schedule, self.connections, strict=True):
            assert isinstance(connection, Connection)
            text = self.stack.through(text, of_text, slice(done[0], before[0]))
            seen = self.visual_stack.through(seen, of_visuals, slice(done[1], before[1]))
            text, seen, done = (
                connection.text.across(text, looking, connection.visual, seen),
                connection.visual.across(seen, listening, connection.text, text),
                before,
            )
        return text, seen, done

    def summarise(self, first_word: Tensor, first_region: Tensor) -> Tensor:
        with full_precision(first_word):
            pooled = self.text_pooler(first_word).relu(), self.visual_pooler(first_region).relu()
        return pooled[0] * pooled[1] if self.options.fusion == "mul" else pooled[0] + pooled[1]

    def write(self, words: Tensor, positions: np.ndarray, after: Continuation) -> Tensor:
        """Only the text stream goes on: the regions have read the prompt, and never read these words."""
        text, done = self.embed_written(words, positions, after), 0
        for (before, _), connection in zip(self.options.schedule, self.connections, strict=True):
            assert isinstance(connection, Connection)
            text, done = self.stack.resume(text, after, done, before), before
            text = connection.text.resume(text, after, across=True)
        return self.stack.resume(text, after, done)


def _schedule(written: list[str] | None, layers: int) -> list[tuple[int, int]]:
    """From `3,4,5`, with one visual layer after each connection; or from `3:0,5:2`, as text:visual."""
    entries = [entry.partition(":") for entry in written or map(str, range(layers // 2, layers))]
    if all(text.isdecimal() and (visual or "0").isdecimal() for text, _, visual in entries):
        schedule = [(int(text), int(visual or number)) for number, (text, _, visual) in enumerate(entries)]
        rising = all(a[0] <= b[0] and a[1] <= b[1] for a, b in pairwise(schedule))
        if rising and schedule[-1][0] < layers and schedule[-1][1] < 48:
            return schedule
    raise SettingsError(
        f"--co-attention takes rising text layers from 0 to {layers - 1}, as in 0,{layers - 1}; "
        "or pairs of a text layer and a visual one, as in 0:0,1:2."
    )
