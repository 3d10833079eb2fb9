"""Pre-training as a task: the chosen objectives, and gauges that need no downstream labels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from chiasm.config import TrainingSettings
from chiasm.console import progress
from chiasm.data.columns import Needs
from chiasm.data.rows import Row
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.errors import DataError, SettingsError, listing, suggest
from chiasm.metrics.classification import accuracy
from chiasm.models import MODELS
from chiasm.models.network import Network
from chiasm.nn.packing import owners_of, starts_of, to_device
from chiasm.objectives import OBJECTIVES
from chiasm.objectives.base import FusionObjective, Objective, prepare_lesson
from chiasm.objectives.contrast import Contrast
from chiasm.objectives.masked_words import hide_words, maskable, word_head, word_logits
from chiasm.objectives.match import Match, TwoCaptionMatch
from chiasm.tasks.base import Assessment, Exhibit, Scores, Task, some_of_each
from chiasm.tasks.retrieval import Retrieval, require_variety

# Fixed, whatever `--mask-rate` and `--seed` are, so that runs can be compared.
_GAUGE_MASK_RATE = 0.15


def check_objectives(names: Sequence[str]) -> None:
    for name in names or [""]:
        if name not in OBJECTIVES:
            raise SettingsError(f"Unknown objective {name!r}. {suggest(name, OBJECTIVES)}")
    pairing = [name for name in names if issubclass(OBJECTIVES[name], Match)]
    if len(pairing) > 1 or len(set(names)) < len(names):
        raise SettingsError("Name each objective once, and at most one kind of match.")


def require_fit(names: Sequence[str], model: str) -> None:
    for name in names:
        if (needs := OBJECTIVES[name].needs) not in MODELS[model].offers:
            fitting = [each for each, kind in OBJECTIVES.items() if kind.needs in MODELS[model].offers]
            raise SettingsError(
                f"{name} needs a model with {needs}. {model} can train on: {listing(fitting)}."
            )


class Pretraining(Task):
    name = "pretrain"
    needs = Needs(required=("image", "text"))
    predicts_as = Retrieval.name
    validation_note = (
        "Image gain is the perplexity of hidden words with another row's photo, divided by that with their "
        "own. At 1 the model ignores the picture. The checkpoint that does best over all objectives is kept."
    )
    text_describes_photo = True
    most_validation_rows = 2000

    @property
    def validation_passes(self) -> int:
        return 3 + self.settings.candidates * (
            self._retrieves and Match.name in (self.settings.objectives or ())
        )

    @property
    def _retrieves(self) -> bool:
        """Towers answer through a blend, which only a retrieval can set."""
        return "towers" in self.offers and bool(
            {Contrast.name, Match.name} & set(self.settings.objectives or ())
        )

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: TrainingSettings) -> None:
        require_variety(rows)
        if TwoCaptionMatch.name in (settings.objectives or ()):
            captions = {(*row.example.fingerprints, row.example.text) for row in rows}
            if len(captions) < 1.5 * len({caption[:-1] for caption in captions}):
                raise DataError(f"{TwoCaptionMatch.name} needs several captions for each photo. Use match.")

    def all_objectives(self) -> list[Objective]:
        return [OBJECTIVES[name](self.settings, self.labels) for name in self.settings.objectives or ()]

    def refresh(self, network: Network, training: Corpus) -> None:
        Retrieval(self.settings, self.labels, self.offers).refresh(network, training)

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        with network.inferring():
            parts = [
                _gauge_match(network, corpus, each)
                if isinstance(each, Match)
                else _gauge_words(network, corpus)
                for each in self.objectives()
                if isinstance(each, FusionObjective)
            ]
        if self._retrieves:
            parts.append(Retrieval(self.settings, self.labels, self.offers).validate(network, corpus, start))
        return Assessment(
            {name: value for part in parts for name, value in part.scores.items()},
            sum(part.merit for part in parts),
            [exhibit for part in parts for exhibit in part.exhibits],
        )


def _gauge_words(network: Network, corpus: Corpus) -> Assessment:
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
            candidates = np.split(maskable(words, special), starts[1:])
            chosen = np.concatenate(
                [
                    start + _choose(some, rng)
                    for start, some, rng in zip(starts, candidates, rngs, strict=True)
                ]
            )
            truth, guesses = words.ids[chosen], []
            for side, batch in enumerate(batches):
                masked = hide_words(batch, chosen, special.mask)
                logits = word_logits(network, network(masked))
                choices = head.choices_of(to_device(truth, fusion.device))
                nats[side] += float(F.cross_entropy(logits, choices, reduction="sum"))
                guesses.append(head.words_of(logits.argmax(1)).tolist())
            texts = np.split(masked.words.ids, starts[1:])
            owners = owners_of(words.lengths)[chosen]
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


def _gauge_match(network: Network, corpus: Corpus, objective: FusionObjective) -> Assessment:
    logits, targets = [], []
    for rows in _batches(network, corpus):
        lesson = prepare_lesson(
            network.fusion, [objective], corpus, rows, [np.random.default_rng(r) for r in rows]
        )
        logits.append(network.heads[objective.head](network(lesson.batch)))
        targets.append(lesson.targets[objective.name])
    scores, truth = torch.cat(logits).cpu(), np.concatenate(targets)
    loss = float(F.cross_entropy(scores, torch.from_numpy(truth)))
    return Assessment({"match_accuracy": accuracy(truth, scores.argmax(1).numpy())}, -loss, [])


def _batches(network: Network, corpus: Corpus) -> list[list[int]]:
    return [[pair.text for pair in some] for some in network.batches(corpus.own_pairs())]
