"""A model with the heads that were trained on it: all that a run's weights hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.console import log, progress
from chiasm.encoders.corpus import Corpus, Pair, unknown_share
from chiasm.encoders.tokenizer import TOLERABLE_UNKNOWN_SHARE
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.shortcut import PAIRS_WORTH_INT8, in_int8
from chiasm.models.space import Vectors
from chiasm.nn.hardware import Hardware
from chiasm.nn.memory import remembering

_GPU_FACTOR = 4  # A GPU takes batches this much larger than a CPU's.
_VECTORS_AT_ONCE = 64


class Blend(nn.Module):
    """How the branches' logits add up to a calibrated answer. Validation sets it; training never reads it."""

    towers: Tensor
    fusion: Tensor
    shift: Tensor
    balance: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        has_towers = "towers" in model.offers
        # `balance` is how far a classifier makes up for the rarity of a class.
        start = {"towers": has_towers, "fusion": not has_towers, "shift": 0, "balance": 0}
        for name, value in start.items():
            self.register_buffer(name, torch.tensor(float(value)))

    def set(self, **values: float) -> None:
        for name, value in values.items():
            self.get_buffer(name).fill_(value)


class Network(nn.Module):
    def __init__(self, body: Model, heads: Mapping[str, nn.Module], hardware: Hardware) -> None:
        super().__init__()
        self.body, self.heads, self.blend, self.hardware = body, nn.ModuleDict(heads), Blend(body), hardware

    def part(self, name: str) -> "Network":
        """One task of several, as a network of its own on the same body."""
        of_task = self.heads[name]
        part = Network(self.body, of_task.get_submodule("heads"), self.hardware)  # type: ignore[arg-type]
        part.blend = of_task.get_submodule("blend")  # type: ignore[assignment]
        return part.train(self.training)

    def as_part(self) -> nn.Module:
        """What `part` is made from."""
        return nn.ModuleDict({"heads": self.heads, "blend": self.blend})

    @property
    def fusion(self) -> FusionModel:
        assert isinstance(self.body, FusionModel)
        return self.body

    def forward(self, batch: Batch) -> Encoded:
        if not batch.is_prefix:
            return self.fusion(batch)
        with remembering() as memory:
            return replace(self.fusion(batch), memory=memory)

    @contextmanager
    def inferring(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad(), self.hardware.autocast():
                yield
        finally:
            self.train(was_training)

    def batches(self, pairs: Iterable[Pair], fullest: bool = False) -> Iterator[list[Pair]]:
        """Neighbours that show one photo stay together, so that it is encoded once for all their texts."""
        usual, most = (self.scaled(size) for size in self.fusion.pairs_at_once)
        batch: list[Pair] = []
        for _, of_photo in groupby(pairs, lambda pair: pair.photo):
            while some := list(islice(of_photo, most)):
                if batch and len(batch) + len(some) > (most if fullest else usual):
                    yield batch
                    batch = []
                batch += some
        if batch:
            yield batch

    def read(
        self, head: Callable[[Encoded], Tensor], corpus: Corpus, pairs: Iterable[Pair], count: int
    ) -> Tensor:
        """What `head` makes of each of `count` pairs: [count, ...], on the CPU."""
        return self._over_batches(lambda batch: head(self(batch)), corpus, pairs, count)

    def read_by_photo(
        self, head: Callable[[Encoded], Tensor], corpus: Corpus, pairs: Sequence[Pair]
    ) -> Tensor:
        """`read` in the order of `pairs`, wherever those of one photo lie."""
        first: dict[object, int] = {}  # Tags and clips go with a photo, so rows must agree in them too.
        beside = ((row.example.tags, row.example.clips) for row in corpus.rows)
        shown = zip(corpus.photo_numbers, beside, strict=True)
        photos = [first.setdefault(each, row) for row, each in enumerate(shown)]
        order = sorted(range(len(pairs)), key=lambda place: photos[pairs[place].photo])
        # Rows with no photo have nothing to share, and keep to the usual batches.
        moved = (
            replace(p, photo=photos[p.photo]) if corpus.photos_of(p) else p
            for p in map(pairs.__getitem__, order)
        )
        return self.read(head, corpus, moved, len(pairs))[torch.from_numpy(np.argsort(order))]

    def vectors(self, corpus: Corpus, rows: np.ndarray | None = None) -> Vectors:
        """Of the rows' own texts and photos, on the device. Each distinct one is embedded once."""
        rows, space = np.arange(len(corpus)) if rows is None else rows, self.body.space
        return Vectors(
            self.text_vectors(corpus, rows),
            self._embed(space.photos, corpus, rows, corpus.photo_numbers),
            corpus.words_of([Pair(row, row) for row in rows.tolist()]),
        )

    def row_vectors(self, corpus: Corpus, across: bool) -> Tensor:
        """[rows, E] of unit length, on the CPU; perhaps to be compared `across` different modalities."""
        offers = self.body.offers
        if "towers" in offers or (across and "modalities" not in offers):
            both = self.vectors(corpus)  # A sum stays in the space, whatever inputs a row lacks.
            return F.normalize(both.texts + both.photos).cpu()
        vector = partial(self.fusion.vector, across=across)
        return F.normalize(self._over_batches(vector, corpus, corpus.own_pairs(), len(corpus)))

    def is_mixed(self, corpus: Corpus) -> bool:
        """Whether its rows differ in their modalities, and this model can compare them across those."""
        return self.body.aligns and len({row.example.modalities for row in corpus.rows}) > 1

    def text_vectors(self, corpus: Corpus, rows: np.ndarray) -> Tensor:
        return self._embed(self.body.space.texts, corpus, rows, corpus.text_numbers)

    def report_text_losses(self, corpus: Corpus) -> int:
        """Tell the user of words that the model will not see. Returns the number of rows to be cut."""
        if cut := self.body.cut_rows(corpus):
            limit = self.body.architecture.max_text_tokens
            log.warning(
                f"Cut the text of {len(cut):,} of {len(corpus):,} rows to {limit} tokens, "
                f"first {cut[0].place}."
            )
        elif (
            corpus.with_tower
            and (towers := self.body.architecture.towers)
            and (long := sum(len(ids) > towers.words.room for ids in corpus.tower_texts))
        ):
            log.warning(
                f"{long:,} of {len(corpus):,} rows pass the text tower's {towers.words.length} tokens. "
                "Only the lighter parts of the model read their ends."
            )
        if (unknown := unknown_share(corpus.tokenizer, corpus.rows)) > TOLERABLE_UNKNOWN_SHARE:
            log.warning(f"This model cannot spell {unknown:.0%} of the text.")
        return len(cut)

    def _over_batches(
        self, function: Callable[[Batch], Tensor], corpus: Corpus, pairs: Iterable[Pair], count: int
    ) -> Tensor:
        outputs = []
        pairs = iter(pairs)
        first = list(islice(pairs, PAIRS_WORTH_INT8))
        # While it trains its weights keep changing, and what validation picks must not hang on rounding.
        path = nullcontext(False) if self.training else in_int8(self.fusion, self.hardware, corpus, first)
        with path as faster, self.inferring(), progress("Scoring", count) as bar:
            # In int8 the cores wait for each other at the end of a batch. A CNN has no memory to spare.
            for some in self.batches(chain(first, pairs), faster and not self.body.runs_own_cnn):
                outputs.append(function(self.fusion.batch_of(corpus, some)))
                bar.advance(len(some))
        return torch.cat(outputs).cpu()

    def _embed(
        self,
        embed: Callable[[Corpus, list[Pair]], Tensor],
        corpus: Corpus,
        rows: np.ndarray,
        numbers: list[int],
    ) -> Tensor:
        _, first, places = np.unique(np.array(numbers)[rows], return_index=True, return_inverse=True)
        chosen = [Pair(row, row) for row in rows[first].tolist()]
        size, outputs = self.scaled(_VECTORS_AT_ONCE), []
        with self.inferring(), progress("Embedding", len(chosen)) as bar:
            for start in range(0, len(chosen), size):
                outputs.append(embed(corpus, chosen[start : start + size]))
                bar.advance(len(outputs[-1]))
        return torch.cat(outputs)[torch.from_numpy(places)]

    def scaled(self, size: int) -> int:
        return size if self.hardware.device.type == "cpu" else _GPU_FACTOR * size
