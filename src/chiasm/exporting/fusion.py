"""The fusion layers on a padded batch.

A model whose `fuse` only norms its parts and calls `one_stream` runs its own code here. The others count
tokens in NumPy, and so have a padded form of that wiring, on their own layers.
"""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.config import MODALITIES
from chiasm.exporting.framing import Framed, frame_for_fusion, marks
from chiasm.exporting.padding import UNREAD, Padded, PaddedPlan, states_at
from chiasm.exporting.regions import Photos
from chiasm.exporting.towers import replaced
from chiasm.models.base import FusionModel
from chiasm.models.batch import Batch, Encoded
from chiasm.models.bert_based import BertBased
from chiasm.models.chiasm import BorrowedWords, Chiasm
from chiasm.models.scale import Scale
from chiasm.models.vilbert import Vilbert
from chiasm.models.vl_bert import VlBert
from chiasm.nn.blocks import Context
from chiasm.nn.packing import Tokens


@dataclass(frozen=True)
class Rows:
    text: Padded  # bare word pieces, as are the next two
    context: Padded | None
    tags: Padded | None
    photos: Photos
    photo_index: Tensor
    # Of a frozen text tower, if the model borrows them.
    text_summaries: Tensor | None = None
    word_table: Tensor | None = None


@singledispatch
def fuse(model: FusionModel, rows: Rows) -> Encoded:
    raise NotImplementedError(f"{type(model).__name__} has no padded form")


@fuse.register
def _as_written(model: BertBased, rows: Rows) -> Encoded:
    def one_stream(batch: Batch, *parts: Any) -> Encoded:
        return _one_stream(model, *(Padded.of_rows(part.values, part.lengths) for part in parts))

    # Each part's mask travels in place of its lengths, which only `one_stream` reads.
    masked: Any = [(part.rows, part.mask) for part in _encode(model, rows)]
    twin = replaced(model, one_stream=one_stream)
    return twin.fuse(Batch(UNREAD, UNREAD), *(Tokens(*part) for part in masked))


@fuse.register
def _vl_bert(model: VlBert, rows: Rows) -> Encoded:
    words, seen = _encode(model, rows)
    looks = model.text_look_norm(seen.values[:, :1].where(seen.filled[..., None], model.no_photo))
    after, segment = words.lengths, model.segments.weight[2]
    regions = model.image_token + model.region_look_norm(seen.values) + model.positions(after) + segment
    end = Padded.whole(model.end_token + model.positions(after + 1) + segment)
    parts = Padded(words.values + looks, words.mask), Padded(regions, seen.mask), end
    return _one_stream(model, *(part.mapped(model.embedding_norm) for part in parts))


@fuse.register
def _vilbert(model: Vilbert, rows: Rows) -> Encoded:
    words, seen = _encode(model, rows)
    first_word = torch.full_like(words.lengths, bool(model.task_tokens))
    if model.task_tokens:
        words = Padded.joined(words.single(model.task_tokens.weight[model.options.task]), words)
    first_region = seen.filled.long()
    seen = Padded.joined(seen.single(model.appearance.bias, present=~seen.filled), seen)
    words, seen = words.mapped(model.embedding_norm), seen.mapped(model.visual_norm)
    looking, listening = (
        PaddedPlan(seen.mask, words.mask.shape[1]),
        PaddedPlan(words.mask, seen.mask.shape[1]),
    )
    plans = PaddedPlan(words.mask), PaddedPlan(seen.mask), looking, listening
    text, regions, done = model.co_attend(words.rows, seen.rows, plans)
    text = states_at(model.stack, Padded.of_rows(text, words.mask), first_word, start=done[0])
    regions = states_at(model.visual_stack, Padded.of_rows(regions, seen.mask), first_region, start=done[1])
    return _encoded(model.summarise(text[:, 0], regions[:, 0]))


@fuse.register
def _scale(model: Scale, rows: Rows) -> Encoded:
    special, slots = model.architecture.special, model.options.slots
    alone, image = {}, _embed_visuals(model, rows)
    has_others = image.filled | (rows.context.filled if rows.context else False)
    for role, pieces, limit in zip(MODALITIES, (rows.text, rows.context), model.limits, strict=False):
        if pieces:
            words = _embed_words(model, frame_for_fusion([(pieces, pieces.lengths >= 0)], special, limit))
            present = pieces.filled | ~has_others if role == "text" else pieces.filled
            alone[role] = Padded(model.embedding_norm(words.values), words.mask & present)
    alone["image"] = image.mapped(model.visual_norm)
    placed, firsts, column = [], [], 0
    for role, tokens in alone.items():
        start = sum(slots[each] for each in MODALITIES[: MODALITIES.index(role)])
        positions = model.joint_positions(start + tokens.positions.clamp(max=slots[role] - 1))
        placed.append(Padded(tokens.through(model.encoder_of(role)).values + positions, tokens.mask))
        firsts.append(torch.zeros_like(tokens.lengths) + column)
        column += tokens.mask.shape[1]
    states = states_at(model.joint, Padded.joined(*placed), torch.cat(firsts, 1))
    fused = {role: states[:, number] * tokens.filled for number, (role, tokens) in enumerate(alone.items())}
    return _encoded(torch.cat([fused.get(role, torch.zeros_like(fused["text"])) for role in MODALITIES], 1))


@fuse.register
def _chiasm(model: Chiasm, rows: Rows) -> Encoded:
    shape = model.architecture
    framed = frame_for_fusion(_sentences(rows), shape.special, shape.max_text_tokens)
    text = _chiasm_words(model, framed.ids, rows.word_table) + model.positions(framed.positions)
    words = Padded(text + model.segments(framed.segments), framed.mask)
    summary = words.single(model.summary_token)
    if model.text_summary and rows.text_summaries is not None:
        read = model.text_summary(rows.text_summaries) * rows.text_summaries.any(1, keepdim=True)
        summary = Padded.whole(summary.values + read[:, None])
    words = Padded.joined(summary, words).mapped(model.word_norm)
    is_word = torch.arange(words.mask.shape[1]) > 0  # and no word may see the summary token
    plan = PaddedPlan(words.mask[:, None] & (is_word | ~is_word[:, None]))

    visuals: Any
    visuals, mask = rows.photos.shown(rows.photo_index)
    patches = model.patches(visuals.features, visuals.boxes)[visuals.picks]
    seen = Padded.of_rows(patches + model.photo_segments(visuals.segments), mask)
    nothing = seen.single(model.no_patch + model.photo_segments.weight[0])
    seen = Padded.joined(nothing, seen).mapped(model.patch_norm)
    context = Context(seen.rows, PaddedPlan(seen.mask, words.mask.shape[1]))
    return _encoded(states_at(model.stack, words, torch.zeros_like(words.lengths), plan, context)[:, 0])


def _chiasm_words(model: Chiasm, ids: Tensor, table: Tensor | None) -> Tensor:
    if not isinstance(words := model.words, BorrowedWords):
        return words(ids)
    own = words.marks((ids - words.first_mark).clamp(min=0))
    if table is None:  # It reads no text.
        return own
    is_mark = ids >= words.first_mark
    borrowed = F.embedding(ids * ~is_mark, table)
    return own.where(is_mark[..., None], words.projection(F.layer_norm(borrowed, table.shape[1:])))


def _sentences(rows: Rows) -> list[tuple[Padded, Tensor]]:
    return [
        (rows.text, rows.text.lengths >= 0),
        *([(rows.context, rows.context.filled)] if rows.context else []),
    ]


def _asking(model: BertBased, sentences: list[tuple[Padded, Tensor]]) -> list[tuple[Padded, Tensor]]:
    """The [MASK] is a sentence of its own, or ends a row's last one."""
    (text, always), mask = sentences[0], [model.architecture.special.mask]
    if len(model.asking((np.empty(0, np.int64),))) > 1:
        return [*sentences, (marks(mask, text), always)]
    is_last = [always] if len(sentences) == 1 else [~sentences[1][1], sentences[1][1]]
    return [
        (Padded.joined(pieces, marks(mask, text, last)), present)
        for (pieces, present), last in zip(sentences, is_last, strict=True)
    ]


def _encode(model: BertBased, rows: Rows) -> tuple[Padded, Padded]:
    """As `collate` and `encode`."""
    shape, sentences = model.architecture, _sentences(rows)
    sentences = _asking(model, sentences) if shape.asks else sentences
    framed = frame_for_fusion(sentences, shape.special, shape.max_text_tokens, rows.tags)
    if shape.asks:  # A text that was cut has lost its own.
        ids = framed.ids.where(framed.positions != framed.lengths - 2, shape.special.mask)
        framed = Framed(ids, framed.segments, framed.mask)
    words = _embed_words(model, framed).through(model.text_layers)
    return words, _embed_visuals(model, rows).through(model.visual_layers)


def _embed_words(model: BertBased, framed: Framed) -> Padded:
    values = model.words(framed.ids) + model.positions(framed.positions) + model.segments(framed.segments)
    return Padded(values, framed.mask)


def _embed_visuals(model: BertBased, rows: Rows) -> Padded:
    photos = rows.photos.averaged() if model.averages_regions and not model.cnn else rows.photos
    visuals, mask = photos.shown(rows.photo_index)
    return Padded.of_rows(model.embed_visuals(visuals), mask)


def _one_stream(model: BertBased, words: Padded, *others: Padded) -> Encoded:
    places = torch.zeros_like(words.lengths)
    if asks := model.architecture.asks:
        places = torch.cat([places, words.lengths - 2], 1)
    states = states_at(model.stack, Padded.joined(words, *others), places)
    summary = torch.tanh(model.pooler(states[:, 0])) if model.pooler else states[:, 0]
    return _encoded(summary, states[:, 1] if asks else None)


def _encoded(summary: Tensor, answers: Tensor | None = None) -> Encoded:
    return Encoded(UNREAD, summary, UNREAD, UNREAD, answers)
