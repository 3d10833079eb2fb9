"""What pre-training has learnt, measured on held-out pairs with no downstream labels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch.nn import functional as F

from chiasm.config import MODALITIES
from chiasm.console import progress
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.metrics.classification import accuracy
from chiasm.models.network import Network
from chiasm.models.soho import Soho
from chiasm.nn.packing import owners_of, positions_of, starts_of, to_device
from chiasm.objectives.base import FusionObjective, Lesson, VectorObjective, prepare_lesson
from chiasm.objectives.masked_words import hide_words, maskable
from chiasm.objectives.word_head import word_guesses, word_head
from chiasm.tasks.base import Assessment, Exhibit, Gallery, some_of_each

# Fixed, whatever `--mask-rate` and `--seed` are, so that runs can be compared.
_GAUGE_MASK_RATE = 0.15
_ENTRIES_SHOWN, _CELLS_SHOWN = 12, 8


def gauge_words(network: Network, corpus: Corpus, causal: bool) -> Assessment:
    """The same words are hidden twice: once with the true photo, once with a swapped one."""
    special, fusion, head = corpus.tokenizer.special, network.fusion, word_head(network)
    nats = np.zeros(2)
    hidden: list[tuple[int, np.ndarray, int, int, int]] = []  # row, its masked ids, truth, two guesses
    with progress("Gauging", len(corpus)) as bar:
        for rows in _batches(network, corpus):
            rngs = [np.random.default_rng(row) for row in rows]
            swapped = [Pair(row, corpus.wrong_photo(row, rng)) for row, rng in zip(rows, rngs, strict=True)]
            batches = [fusion.collate(corpus.samples(p)) for p in ([Pair(row, row) for row in rows], swapped)]
            words = batches[0].words
            starts = starts_of(words.lengths)
            candidates = np.split(maskable(words, special) & (words.segments == 0), starts[1:])
            chosen = np.concatenate(
                [
                    start + _choose(some, rng)
                    for start, some, rng in zip(starts, candidates, rngs, strict=True)
                ]
            )
            truth, guesses = words.ids[chosen], []
            owners, places = owners_of(words.lengths)[chosen], positions_of(words.lengths)[chosen]
            for side, batch in enumerate(batches):
                at = starts_of(batch.words.lengths)[owners] + places  # Another photo brings other tags.
                masked = replace(hide_words(batch, at, special.mask).reading(at), causal=causal)
                logits = word_guesses(network, network(masked), at)
                choices = head.choices_of(to_device(truth, fusion.device))
                nats[side] += float(F.cross_entropy(logits, choices, reduction="sum"))
                guesses.append(head.words_of(logits.argmax(1)).tolist())
            texts = np.split(hide_words(batches[0], chosen, special.mask).words.ids, starts[1:])
            hidden += [(rows[o], texts[o], *ids) for o, *ids in zip(owners, truth, *guesses, strict=True)]
            bar.advance(len(rows))
    loss, swapped_loss = (nats / max(len(hidden), 1)).clip(max=700)  # `exp` would overflow past it.
    scores = {
        "perplexity": math.exp(loss),
        "swapped_perplexity": math.exp(swapped_loss),
        "image_gain": math.exp(swapped_loss - loss),
    }
    return Assessment(scores, -float(loss), _word_exhibits(corpus, hidden))


def _choose(candidates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Places to hide in one text: at least one, so that short texts count too."""
    places = np.flatnonzero(candidates)
    return np.sort(rng.permutation(places)[: max(round(_GAUGE_MASK_RATE * len(places)), 1)])


def _word_exhibits(corpus: Corpus, hidden: list[tuple[int, np.ndarray, int, int, int]]) -> list[Exhibit]:
    by_row: dict[int, list[list[int]]] = {}
    texts = {row: text for row, text, *_ in hidden}
    for row, _, *ids in hidden:
        by_row.setdefault(row, []).append(ids)
    # Rows where the photo changed the answer say the most, so they come first.
    rows = sorted(by_row, key=lambda row: all(own == swapped for _, own, swapped in by_row[row]))
    right = [all(bool(truth == own) for truth, own, _ in by_row[row]) for row in rows]
    decode = corpus.tokenizer.decode
    return [
        Exhibit(
            right[index],
            decode(texts[rows[index]][1:-1]),
            [(digest, "") for digest in corpus.digests[rows[index]]],
            [
                (heading, ", ".join(decode([ids[column]]) for ids in by_row[rows[index]]))
                for column, heading in enumerate(["Hidden", "With this photo", "With another"])
            ],
        )
        for index in some_of_each(right, corpus, rows)
    ]


def gauge_match(network: Network, corpus: Corpus, objective: FusionObjective) -> Assessment:
    logits, targets = [], []
    for lesson in _lessons(network, corpus, [objective]):
        logits.append(network.heads[objective.head](network(lesson.batch)))
        targets.append(lesson.targets[objective.name].values)
    scores, truth = torch.cat(logits).cpu(), np.concatenate(targets)
    loss = float(F.cross_entropy(scores, torch.from_numpy(truth)))
    return Assessment({"match_accuracy": accuracy(truth, scores.argmax(1).numpy())}, -loss, [])


def gauge_losses(network: Network, corpus: Corpus, objectives: Sequence[FusionObjective]) -> Assessment:
    """For those that have no gauge of their own. They share a pass, on true pairs."""
    totals = np.zeros((len(objectives), 2))
    for lesson in _lessons(network, corpus, objectives):
        encoded = network(lesson.batch)
        for total, each in zip(totals, objectives, strict=True):
            targets = lesson.targets[each.name]
            total += float(each.loss(network, encoded, targets)), len(targets.values)
    return _of_losses(
        {each.name: loss / count for each, (loss, count) in zip(objectives, totals, strict=True) if count}
    )


def gauge_contrast(network: Network, corpus: Corpus, objective: VectorObjective) -> Assessment:
    losses, order = [], np.random.default_rng(0).permutation(len(corpus)).tolist()
    for pairs in network.batches(Pair(row, row) for row in order):
        vectors, targets = objective.vectors(network, corpus, pairs), objective.pair(pairs, corpus, [])[1]
        assert targets is not None
        losses.append(float(objective.loss(network, vectors, targets.beside(vectors.texts))))
    return _of_losses({objective.name: float(np.mean(losses))})


def gauge_dictionary(network: Network, corpus: Corpus) -> Assessment:
    """How many entries the photos use, how evenly, and the cells behind some of them."""
    model, rows = cast(Soho, network.body), corpus.first_rows_of_photos.tolist()
    assert model.dictionary is not None
    codes, cells = [], []
    for pairs in network.batches(Pair(row, row) for row in rows):
        samples = corpus.samples(pairs)
        codes += model.dictionary.nearest(model.cells_of(model.collate(samples).visuals)).tolist()
        for pair, sample in zip(pairs, samples, strict=True):
            for digest, photo in zip(corpus.photos_of(pair), sample.photos, strict=True):
                cells += [(digest, box) for box in photo.boxes.tolist()]
    counts = np.bincount(codes, minlength=len(model.dictionary.entries))
    shares = counts[counts > 0] / len(codes)
    scores = {
        "entries_used": float(len(shares)),
        "effective_entries": math.exp(-(shares * np.log(shares)).sum()),
    }
    behind: dict[int, dict[str, list[float]]] = {}
    for code, (digest, box) in zip(codes, cells, strict=True):
        behind.setdefault(code, {}).setdefault(digest, box)  # One cell of each photo.
    galleries = [
        Gallery(
            f"Entry {code}: {counts[code]:,} of {len(codes):,} cells",
            list(behind[code].items())[:_CELLS_SHOWN],
        )
        for code in sorted(behind, key=lambda code: -len(behind[code]))[:_ENTRIES_SHOWN]
    ]
    return Assessment(scores, 0.0, [], galleries=galleries)


def gauge_weights(network: Network, corpus: Corpus) -> Assessment:
    """The mean of the score matrix, each entry over the rows that have both its modalities."""
    sums, counts = np.zeros((2, len(MODALITIES), len(MODALITIES)))
    for pairs in network.batches(corpus.own_pairs()):
        found = network(replace(network.fusion.collate(corpus.samples(pairs)), fused=False)).modalities
        sums += found.weights.sum(0).cpu().numpy()
        counts += (found.present[:, :, None] & found.present[:, None]).sum(0)
    means = {
        role: {other: sums[i, j] / counts[i, j] for j, other in enumerate(MODALITIES) if counts[i, j]}
        for i, role in enumerate(MODALITIES)
        if counts[i, i]
    }
    return Assessment({}, 0.0, [], modality_weights=means)


def _of_losses(losses: dict[str, float]) -> Assessment:
    scores = {f"{name.replace('-', '_')}_loss": float(loss) for name, loss in losses.items()}
    return Assessment(scores, -sum(scores.values()), [])


def _lessons(network: Network, corpus: Corpus, objectives: Sequence[FusionObjective]) -> Iterator[Lesson]:
    for rows in _batches(network, corpus):
        yield prepare_lesson(
            network.fusion, objectives, corpus, rows, [np.random.default_rng(r) for r in rows]
        )


def _batches(network: Network, corpus: Corpus) -> list[list[int]]:
    return [[pair.text for pair in some] for some in network.batches(corpus.own_pairs())]
