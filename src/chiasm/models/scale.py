"""SCALE (Dong et al., 2022, arXiv:2109.04275): an encoder for each of five modalities, then a joint one.

[CLS] text [SEP]           -> encoder -+-> first state -> ReLU pooler -> vectors -> S softmax(S)
[CLS] name value ... [SEP] -> encoder -+
whole image, regions       -> encoder -+
mean, frames               -> encoder -+
mean, mel frames           -> encoder -+-> + positions -> joint co-transformer -> five first states
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.config import CLIP_ROLES, MODALITIES, Settings
from chiasm.data.examples import Row
from chiasm.data.rows import distinct_clips
from chiasm.encoders.corpus import Corpus, Sample, spread
from chiasm.encoders.extractor import ClipRules
from chiasm.encoders.projection import BoxLinear, StandardisedLinear
from chiasm.encoders.tokenizer import framed_length
from chiasm.errors import SettingsError
from chiasm.models.base import Architecture, Origin
from chiasm.models.batch import Batch, Encoded, Modalities, Visuals
from chiasm.models.bert_based import BertBased
from chiasm.models.five import collate_clips, collate_text_and_table, with_zeros
from chiasm.nn.blocks import Prelude, Stack, StackShape, initialise
from chiasm.nn.continuation import Continuation
from chiasm.nn.hardware import full_precision
from chiasm.nn.harmony import harmonise
from chiasm.nn.packing import Tokens, join, owners_of, positions_of, starts_of, to_device

_HEADS, _PUBLISHED_DEPTH, _IMAGE_SLOTS, _CLIPS_TO_SAMPLE = 8, 6, 128, 256


class Options(BaseModel, frozen=True, extra="forbid"):
    encoder: StackShape  # of the image, the video and the audio
    joint: StackShape
    vector_width: int
    slots: dict[str, int]  # how many of the joint positions each modality has
    clip_positions: dict[str, int]
    missing: Literal["skip", "zeros"] = "skip"
    weights: Literal["harmonised", "uniform"] = "harmonised"
    # The image's summary token is the photo as a whole, not its regions' mean: most products are things
    # that a detector has no name for. Stored features have only the mean.
    whole_image: bool = False
    aligned: bool = False  # Its last training contrasted the modalities.
    # The release differs from the paper. Table and text share an encoder, and so do video and image. Its
    # masked tasks read the states from before the joint layers, and take their weights from those after.
    released: bool = False


class ClipEmbedding(nn.Module):
    def __init__(self, shape: StackShape, positions: int) -> None:
        super().__init__()
        self.positions = nn.Embedding(positions, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.norm_eps)


class Scale(BertBased):
    offers = BertBased.offers | {"modalities"}
    default_objectives = (
        *("masked-words", "masked-entities", "masked-region-features", "masked-frames", "masked-audio"),
        "modality-contrast",
    )
    own_settings = (
        "joint_layers",
        "frames",
        "audio_seconds",
        "missing",
        "modality_weights",
        "query",
        "gallery",
    )

    def __init__(self, architecture: Architecture) -> None:
        self.options = options = Options(**architecture.options)
        super().__init__(architecture)
        self.averages_regions, self.keeps_whole_image = not options.whole_image, options.whole_image
        text, rate, clips = architecture.stack, architecture.dropout, architecture.clip_widths
        self.geometry = BoxLinear(text.width, area=True)
        self.visual_norm = nn.LayerNorm(text.width, text.norm_eps)
        self.clip_maps = nn.ModuleDict({role: StandardisedLinear(n, text.width) for role, n in clips.items()})
        self.clip_embeddings = nn.ModuleDict(
            {role: ClipEmbedding(text, options.clip_positions[role]) for role in clips}
        )
        shapes = dict.fromkeys(["image", *clips], options.encoder)
        shapes["table"] = text.model_copy(update={"layers": options.encoder.layers})
        self.encoders = nn.ModuleDict(
            {role: Stack(shape, rate) for role, shape in shapes.items() if self._encoder_name(role) == role}
        )
        roles = [role for role in MODALITIES if role in clips or role not in CLIP_ROLES]
        self.poolers = nn.ModuleDict({role: nn.Linear(text.width, options.vector_width) for role in roles})
        self.joint_positions = nn.Embedding(sum(options.slots.values()), text.width)
        self.joint = Prelude(options.joint, options.joint.layers, dropout_rate=0.0)
        self.apply(initialise)

    @classmethod
    def configure(cls, architecture: Architecture, settings: Settings) -> Architecture:
        if not architecture.options:
            architecture = _published_proportions(architecture, settings)
        options = Options(**architecture.options)
        contrasts = "modality-contrast" in (settings.objectives or cls.default_objectives)
        changes = {
            "missing": settings.missing or options.missing,
            "weights": settings.modality_weights or options.weights,
            "whole_image": not settings.features,
            "aligned": contrasts and not {"pretrain", "retrieval"}.isdisjoint(str(settings.task).split(",")),
        }
        if changes["missing"] == "zeros" and architecture.cnn:
            raise SettingsError("--missing zeros stands for features, so it cannot go with --train-backbone.")
        return architecture.model_copy(update={"options": options.model_dump() | changes})

    @classmethod
    def defaults(cls, architecture: Architecture, settings: Settings) -> dict[str, Any]:
        options = Options(**architecture.options)
        in_effect = {
            "joint_layers": options.joint.layers,
            "missing": options.missing,
            "modality_weights": options.weights,
        }
        return (
            super().defaults(architecture, settings) | in_effect | ClipRules().model_dump(exclude={"stored"})
        )

    @classmethod
    def objectives_for(cls, architecture: Architecture, settings: Settings) -> list[str]:
        unusable = "masked-region-features" if settings.visuals == "pooled" else None
        return [name for name in cls.default_objectives if name != unusable]

    @property
    def summary_width(self) -> int:
        return len(MODALITIES) * self.architecture.stack.width

    @property
    def aligns(self) -> bool:
        return self.options.aligned

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        super().start_from(origin)
        if origin.weights:  # The table's encoder starts as the text's lower layers.
            self.encoders["table"].load_state_dict(self.stack.state_dict(), strict=False)

    @torch.no_grad()
    def start_seeing(self, origin: Origin) -> None:
        super().start_seeing(origin)
        for role, projection in self.clip_maps.items():
            assert origin.corpus is not None and isinstance(projection, StandardisedLinear)
            clips = [clip for clip in distinct_clips(origin.corpus.rows) if clip.role == role]
            projection.fit(
                np.concatenate([origin.corpus.store.clips[c] for c in spread(clips, _CLIPS_TO_SAMPLE)])
            )

    def cut_rows(self, corpus: Corpus) -> list[Row]:
        most_text, most_table = self.limits
        return [
            row
            for row, sentences, entities in zip(corpus.rows, corpus.sentences, corpus.entities, strict=True)
            if framed_length(sentences[:1]) > most_text or 2 + sum(map(len, entities)) > most_table
        ]

    def collate(self, samples: Sequence[Sample]) -> Batch:
        shape, imputes = self.architecture, self.options.missing == "zeros"
        wholes = {role: (self.options.slots[role] - 1, width) for role, width in shape.clip_widths.items()}
        given = np.array([sample.modalities for sample in samples])
        if imputes:
            samples = with_zeros(samples, wholes, shape.feature_width)
        return Batch(
            collate_text_and_table(samples, shape.special, self.limits, imputes),
            self.collate_photos(samples),
            clips={
                role: collate_clips([sample.clips.get(role) for sample in samples], width, most)
                for role, (most, width) in wholes.items()
            },
            given=given,
        )

    def embed_words(self, batch: Batch) -> Tokens:
        """The table counts its positions afresh, and is a first segment too."""
        words = batch.words
        values = (
            self.look_up(self.words, words.ids)
            + self.look_up(self.positions, positions_of(_word_lengths(batch).ravel()))
            + self.look_up(self.segments, words.segments * ~words.in_table)
        )
        return Tokens(values, words.lengths)

    def embed_visuals(self, visuals: Visuals) -> Tensor:
        return self.appearance_of(visuals) + self.geometry(self.boxes_of(visuals))

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        own = self.each_alone(batch, words, visuals)
        present = np.stack([own[role].lengths > 0 for role in MODALITIES], 1)
        with full_precision(words.values):
            pooled = [
                self.poolers[role](_firsts(own[role])).relu() for role in MODALITIES if role in self.poolers
            ]
            vectors = _spread_out(F.normalize(torch.cat(pooled)), present)
            weights = self._weights(vectors, present)
        nothing = words.values[:0]
        if not batch.fused:
            modalities = Modalities(present, vectors, weights, weights.diagonal(0, 1, 2))
            return Encoded(batch, nothing, nothing, nothing, modalities=modalities)
        firsts, (of_words, of_visuals, *of_clips) = self._together(batch, own)
        fused = _spread_out(firsts, present)
        # A new head guesses too faintly, and its gradient would raise the diagonal by driving the modalities
        # apart for good. The release keeps it from their vectors too, by its second matrix.
        of_tasks = self._weights(fused, present) if self.options.released else weights.detach()
        clips = dict(zip(CLIP_ROLES, of_clips, strict=True))
        modalities = Modalities(present, vectors, weights, of_tasks.diagonal(0, 1, 2), clips)
        return Encoded(batch, fused.flatten(1), of_words, of_visuals, modalities=modalities)

    def collate_prefix(self, samples: Sequence[Sample]) -> Batch:
        """Without a word, a sample would skip the text's encoder, and leave it nothing to go on from."""
        word = (np.array([self.architecture.special.mask]),)
        return self.collate([s if s.modalities[0] else replace(s, sentences=word) for s in samples])

    def write(self, words: Tensor, positions: np.ndarray, after: Continuation) -> Tensor:
        slots = self.look_up(self.joint_positions, positions.clip(max=self.options.slots["text"] - 1))
        return self.joint.resume(super().write(words, positions, after) + slots, after)

    def vector(self, batch: Batch, across: bool) -> Tensor:
        """The sum of the joint first states, as published. No loss aligns those `across` modalities."""
        if across and self.aligns:
            found = self(replace(batch, fused=False)).modalities
            # One that the others do not bear out, such as a table of sizes and seasons, counts for less.
            agreement = found.weights.sum(1) - found.weights.diagonal(0, 1, 2)
            each = found.vectors * (agreement.square() + 1e-4)[..., None]
        else:
            each = self(batch).summary.unflatten(1, (len(MODALITIES), -1))
        assert batch.given is not None
        return (each * to_device(batch.given[..., None], self.device)).sum(1)

    def each_alone(self, batch: Batch, words: Tokens, visuals: Tokens) -> dict[str, Tokens]:
        """Each modality's final states in its own encoder."""
        values, in_table = self.normed(words, self.embedding_norm).values, batch.words.in_table
        inputs = {
            role: Tokens(values.index_select(0, to_device(np.flatnonzero(marks), self.device)), lengths)
            for role, marks, lengths in zip(
                MODALITIES, (~in_table, in_table), _word_lengths(batch).T, strict=False
            )
        }
        inputs["image"] = self.normed(visuals, self.visual_norm)
        inputs |= {role: self._embed_clips(role, batch) for role in batch.clips}
        own = dict.fromkeys(MODALITIES, Tokens(values[:0], np.zeros_like(words.lengths)))
        for role, tokens in inputs.items():
            own[role] = self.encoder_of(role).over(tokens, causal=batch.causal and role == "text")
        return own

    def encoder_of(self, role: str) -> Stack:
        name = self._encoder_name(role)
        encoder = self.stack if name == "text" else self.encoders[name]
        assert isinstance(encoder, Stack)
        return encoder

    def _together(self, batch: Batch, own: dict[str, Tokens]) -> tuple[Tensor, list[Tensor]]:
        """The joint first states, modality by modality; and the states read of the words and each other."""
        placed, start = [], 0
        for role in MODALITIES:
            tokens, slots = own[role], self.options.slots[role]
            positions = start + positions_of(tokens.lengths).clip(max=slots - 1)
            values = tokens.values + self.look_up(self.joint_positions, positions)
            placed.append(self.normed(Tokens(values, tokens.lengths), nn.Identity()))
            start += slots
        words, of_words = join(placed[:2])
        values, plan, places = self.stream(batch, [words, *placed[2:]])
        of_modalities = [places[0][rows] for rows in of_words] + places[1:]
        firsts = np.concatenate([rows[_first_rows(t)] for rows, t in zip(of_modalities, placed, strict=True)])
        read = [batch.read_words, batch.read_visuals]
        read += [batch.clips[role].hidden if role in batch.clips else firsts[:0] for role in CLIP_ROLES]
        if self.options.released:
            parts = join([own["text"], own["table"]])[0], *(own[role] for role in MODALITIES[2:])
            before = [t.values[to_device(rows, self.device)] for t, rows in zip(parts, read, strict=True)]
            return self.joint(values, plan, firsts), before
        wanted = [firsts, *(of_part[rows] for of_part, rows in zip(places, read, strict=True))]
        of_firsts, *after = self.joint(values, plan, np.concatenate(wanted)).split([len(w) for w in wanted])
        return of_firsts, after

    def _embed_clips(self, role: str, batch: Batch) -> Tokens:
        clips, projection, embedding = batch.clips[role], self.clip_maps[role], self.clip_embeddings[role]
        assert isinstance(projection, StandardisedLinear) and isinstance(embedding, ClipEmbedding)
        values = projection(to_device(clips.features, self.device)).float()
        values = self.hide(values, clips, projection.bias)
        values = values + self.look_up(embedding.positions, positions_of(clips.lengths))
        return self.normed(Tokens(values, clips.lengths), embedding.norm)

    def _weights(self, vectors: Tensor, present: np.ndarray) -> Tensor:
        if self.options.weights == "uniform":
            return to_device(present[:, :, None] & present[:, None], self.device).float()
        with full_precision(vectors):
            return harmonise(vectors, to_device(present, self.device))

    def _encoder_name(self, role: str) -> str:
        return {"table": "text", "video": "image"}.get(role, role) if self.options.released else role

    @property
    def limits(self) -> tuple[int, int]:
        """Of the text and of the table. The release gives each a fixed length."""
        most, slots = self.architecture.max_text_tokens, self.options.slots
        return (
            (min(most, slots["text"]), min(most, slots["table"])) if self.options.released else (most, most)
        )


def _published_proportions(architecture: Architecture, settings: Settings) -> Architecture:
    """At base size every stack has 6 layers, the text's being BERT's first. Narrower ones have fewer."""
    text = architecture.stack
    depth = _PUBLISHED_DEPTH if text.width >= 768 else 2 if text.width >= 256 else 1
    text_layers = min(text.layers, _PUBLISHED_DEPTH) if settings.text_layers is None else settings.text_layers
    if text_layers > text.layers:
        raise SettingsError(f"--text-layers can be at most {text.layers}, the text encoder's, for scale.")
    heads, wider = (
        _HEADS if text.width % (4 * _HEADS) == 0 and text.width >= 256 else text.heads,
        text.width * 4 // 3,
    )
    layers = depth if settings.visual_layers is None else settings.visual_layers
    rules = ClipRules.of(settings)
    clip_slots = {role: 1 + rules.most_tokens(role) for role in CLIP_ROLES}
    options = Options(
        encoder=StackShape(width=text.width, layers=layers, heads=heads, inner_width=wider),
        joint=StackShape(
            width=text.width,
            layers=settings.joint_layers or depth,
            heads=heads,
            inner_width=4 * text.width,
            activation="gelu_sigmoid",
        ),
        vector_width=wider,
        slots={
            **dict.fromkeys(MODALITIES[:2], architecture.max_text_tokens),
            "image": _IMAGE_SLOTS,
            **clip_slots,
        },
        clip_positions=clip_slots,
    )
    changes: dict[str, Any] = {"pooler": False, "text_layers": 0, "visual_layers": 0}
    changes |= {"stack": text.model_copy(update={"layers": text_layers}), "options": options.model_dump()}
    return architecture.model_copy(update=changes)


def _word_lengths(batch: Batch) -> np.ndarray:
    """[B, 2]: of each sample's text and of its table."""
    words = batch.words
    spans = 2 * owners_of(words.lengths) + words.in_table
    return np.bincount(spans, minlength=2 * len(words.lengths)).reshape(-1, 2)


def _first_rows(tokens: Tokens) -> np.ndarray:
    return starts_of(tokens.lengths)[tokens.lengths > 0]


def _firsts(tokens: Tokens) -> Tensor:
    return tokens.values.index_select(0, to_device(_first_rows(tokens), tokens.values.device)).float()


def _spread_out(rows: Tensor, present: np.ndarray) -> Tensor:
    """One row for each modality that is `present` [B, 5], modality by modality -> [B, 5, W], with zeros."""
    picks = np.where(present.T, np.cumsum(present.T).reshape(present.T.shape), 0).T
    return F.pad(rows, (0, 0, 1, 0))[to_device(np.ascontiguousarray(picks), rows.device)]
