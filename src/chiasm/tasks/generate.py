"""Text about a photo, video or sound, perhaps after a prompt: captions, translations, answers, replies."""

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from chiasm.config import Settings
from chiasm.console import progress
from chiasm.data.columns import Needs
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.lexicon import as_prose
from chiasm.errors import DataError, SettingsError
from chiasm.metrics.answers import soft_accuracy
from chiasm.metrics.captions import caption_scores, translation_scores
from chiasm.models.network import Network
from chiasm.nn.constraints import Demand, bank_count
from chiasm.nn.decoding import Search, decode
from chiasm.objectives.base import Objective
from chiasm.objectives.writer import CachedPen, Tables
from chiasm.objectives.writing import Writing
from chiasm.tasks import gauges
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, some_of_each
from chiasm.tasks.required_words import Speller, best_tags

DEFAULT_BEAMS = 5
_SLOTS_IN_BATCH = 160  # on a CPU


class Generate(Task):
    name = "generate"
    needs = Needs(
        required=("target",), optional=("image", "text", "context", "table"), welcome=("answers", "require")
    )
    scored_by = ("answers",)
    reads_text_tower = False
    draws_by_photo = True
    batch_sizes = 160, 40
    validation_note = (
        "The checkpoint with the best CIDEr-D is kept; for questions with answers, the most accurate."
    )
    most_validation_rows = 5000

    def all_objectives(self) -> list[Objective]:
        return [Writing(self.settings, self.labels)]

    @property
    def validation_passes(self) -> int:
        return 3

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        writing = Writing(self.settings, self.labels)
        groups = writing.sharing(corpus, range(len(corpus)))
        firsts = [rows[0] for rows in groups]
        answers = self._write(network, corpus, firsts)
        for row, answer in zip(firsts, answers, strict=True):
            if "error" in answer:
                raise DataError(f"{corpus.rows[row].place}: {answer['error']}.")
        texts = [answer["output"] for answer in answers]
        references = [[text for row in rows for text in corpus.rows[row].truth.targets] for rows in groups]
        scores = caption_scores(texts, references)
        if all(row.truth.answers for row in corpus.rows):
            of_rows = (
                (text, corpus.rows[row]) for text, rows in zip(texts, groups, strict=True) for row in rows
            )
            scores["accuracy"] = float(
                np.mean([soft_accuracy(text, row.truth.answers) for text, row in of_rows])
            )
        elif any(row.example.text for row in corpus.rows):
            scores |= translation_scores(texts, references)
        with network.inferring():
            loss = -gauges.gauge_losses(network, corpus, [writing]).merit
        scores["perplexity"] = math.exp(min(loss, 700))
        # The loss settles ties, as among a few rows that no text yet matches.
        merit = (scores.get("accuracy", scores["cider"]) - 0.01 * loss) / 100
        return Assessment(scores, merit, _exhibits(corpus, firsts, texts, references))

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        """Rows with the same input get the same text, unless it is sampled."""
        leaders = {}
        for rows in Writing(self.settings, self.labels).sharing(corpus, range(len(corpus))):
            first: dict[object, int] = {}
            for row in rows:
                own = row if self.settings.samples else corpus.rows[row].example.question.required
                leaders[row] = first.setdefault(own, row)
        distinct = list(dict.fromkeys(leaders.values()))
        answers = dict(zip(distinct, self._write(network, corpus, distinct), strict=True))
        return [dict(answers[leaders[row]]) for row in range(len(corpus))]

    def _write(self, network: Network, corpus: Corpus, rows: Sequence[int]) -> list[Prediction]:
        settings, writing = self.settings, Writing(self.settings, self.labels)
        search = _search(settings, network.body.architecture.positions)
        if (
            settings.require_tags
            and not any(best_tags(corpus, row) for row in rows)
            and not corpus.store.extractor.class_names
        ):
            raise SettingsError(
                "--require-tags needs tags, and this model has no detector. Add a `tags` column."
            )
        answers: dict[int, Prediction] = {}
        with network.inferring(), progress("Writing", len(rows)) as bar:
            tables, demands = Tables(network), {}
            speller = Speller(writing.lexicon(corpus), tables)
            for row in rows:
                try:
                    demands[row] = speller.demand(corpus, row, settings)
                except DataError as error:
                    answers[row] = {"error": str(error)}
            rngs = self._generators(corpus, rows)
            for some in _batches(demands, search.beams, network.scaled(_SLOTS_IN_BATCH)):
                prefixes = network.fusion.prefix_of(corpus, [writing.prefix(corpus, row) for row in some])
                pen = CachedPen(tables, network(prefixes).memory, len(some))
                own = [demands[row] for row in some], [rngs[row] for row in some if rngs]
                for row, text in zip(some, decode(pen, speller.alphabet, search, *own), strict=True):
                    output = as_prose(speller.letters[token] for token in text.tokens)
                    answers[row] = {"output": output, "confidence": math.exp(text.log_chance)}
                bar.advance(len(some))
        return [answers[row] for row in rows]

    def _generators(self, corpus: Corpus, rows: Sequence[int]) -> dict[int, np.random.Generator]:
        """By a row's content and how often that came before, so that its neighbours do not matter."""
        seed, rngs, met = self.settings.sampling_seed, {}, dict[int, int]()
        for row in rows if self.settings.samples else ():
            example = corpus.rows[row].example
            content = zlib.crc32(repr((example.fingerprints, example.text, example.fields)).encode())
            met[content] = met.get(content, 0) + 1
            rngs[row] = np.random.default_rng(None if seed is None else [seed, content, met[content]])
        return rngs


def _search(settings: Settings, positions: int) -> Search:
    if (max_tokens := settings.max_tokens or 1) > positions - 2:
        raise SettingsError(f"--max-tokens can be at most {positions - 2} for this model.")
    if settings.samples:
        return Search(max_tokens, temperature=settings.temperature or 1.0, top_p=settings.top_p or 1.0)
    given = settings.model_dump(include={"length_penalty", "early_stop"}, exclude_none=True)
    return Search(max_tokens, settings.beams or DEFAULT_BEAMS, **given)


def _batches(demands: dict[int, Demand], beams: int, most_slots: int) -> Iterator[list[int]]:
    """Rows with like numbers of banks go together, as a batch has the most for each."""
    banks = {row: bank_count(demand) for row, demand in demands.items()}
    for count, alike in groupby(sorted(banks, key=banks.__getitem__), banks.__getitem__):
        rows, size = list(alike), max(most_slots // max(count * beams, 2), 1)
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def _exhibits(
    corpus: Corpus, rows: list[int], texts: list[str], references: list[list[str]]
) -> list[Exhibit]:
    """Of the first texts, those that share half their words with a reference count as right."""
    right = [
        caption_scores([text], [own])["rouge_l"] >= 50
        for text, own in zip(texts[:64], references, strict=False)
    ]
    return [
        Exhibit(
            right[at],
            corpus.rows[rows[at]].example.text,
            [(digest, "") for digest in corpus.digests[rows[at]][:2]],
            [("Written", texts[at]), ("Target", references[at][0])],
        )
        for at in some_of_each(right, corpus, rows)
    ]
