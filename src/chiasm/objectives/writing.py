"""Learning to write a row's target: piece by piece, and at last perhaps by the CIDEr-D of its own texts."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.data.examples import Row
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.encoders.lexicon import END, UNKNOWN, Lexicon, as_prose
from chiasm.metrics.captions import Cider
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.network import Network
from chiasm.models.sizes import default_learning_rate
from chiasm.nn.constraints import Demand
from chiasm.nn.decoding import Alphabet, Search, decode
from chiasm.nn.packing import to_device
from chiasm.objectives.base import FusionObjective, Generators, Targets
from chiasm.objectives.word_head import WORD_HEAD
from chiasm.objectives.writer import WRITER, CachedPen, Tables, Writer, teacher_forced, writer_of

_MOST_TARGETS = 5  # of a row, in one step
_MOST_SHARING = 8  # Texts of one prefix attend in one square, which must stay small.
_SAMPLES = 5
_SELF_CRITICAL_RATE = 0.15  # of the usual one. Its gradient is mostly noise, and five times this does harm.
_NO_WORDS = np.empty(0, np.int32)
# Unless the reward sees where a text ends, it pays for tails such as "with a".
_LAST_WORD = " endoftext"


class Writing(FusionObjective):
    """Its targets are pieces. Their `details` are each prefix's texts, and any weights of the pieces."""

    name = head = WRITER
    has_own_pass = True
    starts_from = (WRITER, WORD_HEAD)

    critic: Network | None = None  # Once self-critical training has begun.
    _judge: "_Judge | None" = None
    _lexicon: Lexicon | None = None

    def texts_to_write(self, row: Row) -> tuple[str, ...]:
        return row.truth.targets

    def lexicon(self, corpus: Corpus) -> Lexicon:
        self._lexicon = self._lexicon or Lexicon(self.labels.pieces, corpus.tokenizer)
        return self._lexicon

    def prefix(self, corpus: Corpus, row: int) -> Pair:
        """Fields and context, then the text. The latest of a long history matters most, so its start goes."""
        prompt = np.concatenate(corpus.sentences[row][::-1])
        room = (self.settings.max_text_tokens or len(prompt) + 3) - 3
        prompt = prompt[max(min(len(prompt) - room, len(prompt) - len(corpus.sentences[row][0])), 0) :]
        return Pair(row, row, sentences=(_NO_WORDS, prompt) if len(prompt) else (_NO_WORDS,))

    def sharing(self, corpus: Corpus, rows: Iterable[int]) -> list[list[int]]:
        """These rows, grouped by their prefix."""
        groups: dict[Hashable, list[int]] = {}
        for row in rows:
            example = corpus.rows[row].example
            shown = corpus.photo_numbers[row], example.tags, *(clip.digest for clip in example.clips)
            groups.setdefault((self._prompt_number(corpus, row), *shown), []).append(row)
        return list(groups.values())

    def new_head(self, model: Model) -> nn.Module:
        return Writer(model, self.labels.pieces)

    @torch.no_grad()
    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        """From an earlier writer, whose pieces come first; or from a masked-word head; or from the counts."""
        head, table = writer_of(network), Tables(network).inputs[:-1]
        texts = self.lexicon(corpus).encode(
            [text for row in corpus.rows for text in self.texts_to_write(row)]
        )
        counts = 0.1 + np.bincount(np.concatenate([np.full(len(texts), END), *texts]), minlength=len(table))
        head.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))
        if head.decoder:
            head.decoder.weight.copy_(table)
        if isinstance(head.norm, nn.LayerNorm):  # Logits start no wider than the counts' own.
            head.norm.weight.fill_(min(1 / float(table.norm(dim=1).mean()), 1))
        for name, weights in head.state_dict().items():
            if name in pretrained and ("offsets" in pretrained or name.startswith(("dense.", "norm."))):
                weights[: len(pretrained[name])] = pretrained[name]

    def before_step(self, network: Network, share: float) -> None:
        self.critic = network if share >= 1 - self.settings.self_critical else None
        usual = default_learning_rate(network.body.architecture.stack)
        self.most_rate = _SELF_CRITICAL_RATE * usual if self.critic else math.inf

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        if self.critic:
            return self._criticised(self.critic, corpus, [pair.text for pair in pairs], rngs)
        drawn: dict[int, list[str]] = {pair.text: [] for pair in pairs}
        for pair, rng in zip(pairs, rngs, strict=True):
            own = self.texts_to_write(corpus.rows[pair.text])
            drawn[pair.text] += [own[n] for n in rng.permutation(len(own))[:_MOST_TARGETS]]
        encoded = iter(self.lexicon(corpus).encode([text for row in drawn for text in drawn[row]]))
        ended = {row: [self._ended(next(encoded)) for _ in own] for row, own in drawn.items()}
        prefixes, texts = [], []
        for rows in self.sharing(corpus, drawn):
            shared = [text for row in rows for text in ended[row]]
            for start in range(0, len(shared) or 1, _MOST_SHARING):
                prefixes.append(self.prefix(corpus, rows[0]))
                texts.append(shared[start : start + _MOST_SHARING])
        return prefixes, _as_targets(texts)

    def collate(self, fusion: FusionModel, corpus: Corpus, pairs: list[Pair]) -> Batch:
        return fusion.prefix_of(corpus, pairs)

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        if not len(targets.values):
            return 0 * writer_of(network).bias.sum()
        texts, weights = targets.details
        logits = teacher_forced(Tables(network), encoded.memory, texts)
        if weights is not None:
            losses = F.cross_entropy(logits, targets.beside(logits), reduction="none")
            return losses @ to_device(weights, logits.device)
        smoothing = self.settings.label_smoothing * network.training
        return F.cross_entropy(logits, targets.beside(logits), reduction="sum", label_smoothing=smoothing)

    def _prompt_number(self, corpus: Corpus, row: int) -> int:
        return corpus.text_numbers[row]

    def _ended(self, pieces: np.ndarray) -> np.ndarray:
        """A text that is cut does not end there."""
        return np.append(pieces, END)[: 1 + (self.settings.max_tokens or len(pieces))]

    def _criticised(
        self, network: Network, corpus: Corpus, rows: list[int], rngs: Generators
    ) -> tuple[list[Pair], Targets]:
        """Self-critical training (Rennie et al., 2017, arXiv:1612.00563). A sample's baseline is the mean
        reward of the others. Only the first row of a prefix draws, so that no split of a step matters."""
        judge = self._judge = self._judge or _Judge(self, corpus)
        leaders = [(row, rng) for row, rng in zip(rows, rngs, strict=True) if row in judge.items]
        if not leaders:
            return [self.prefix(corpus, rows[0])], _as_targets([[]])
        prefixes, lexicon = [self.prefix(corpus, row) for row, _ in leaders], self.lexicon(corpus)
        with network.inferring():
            pen = CachedPen(
                Tables(network), network(self.collate(network.fusion, corpus, prefixes)).memory, len(prefixes)
            )
            written = decode(
                pen,
                Alphabet(END, UNKNOWN, lexicon.joins, np.arange(len(lexicon.pieces))),
                Search(self.settings.max_tokens or 1, temperature=1.0),
                [Demand()] * (_SAMPLES * len(leaders)),
                [each for _, rng in leaders for each in rng.spawn(_SAMPLES)],
                _SAMPLES,
            )
        texts, weights = [], []
        for number, (row, _) in enumerate(leaders):
            own = [each.tokens for each in written[number * _SAMPLES :][:_SAMPLES]]
            rewards = np.array(
                [judge.reward(as_prose(lexicon.pieces[n][0] for n in each), row) for each in own]
            )
            texts.append([np.array([*each, END]) for each in own])
            gains = (rewards - rewards.mean()) * _SAMPLES / (_SAMPLES - 1)
            weights += [gains.repeat([len(each) for each in texts[-1]])]
        return prefixes, _as_targets(texts, np.concatenate(weights, dtype=np.float32))


class Captioning(Writing):
    """For pre-training: the row's text is the target, and there is no prompt."""

    name = "captioning"
    learns_from: ClassVar[str] = "text"

    def texts_to_write(self, row: Row) -> tuple[str, ...]:
        return (row.example.text,) if row.example.text else ()

    def prefix(self, corpus: Corpus, row: int) -> Pair:
        return Pair(row, row, sentences=(_NO_WORDS,))

    def _prompt_number(self, corpus: Corpus, row: int) -> int:
        return 0


class _Judge:
    """CIDEr-D, with the document frequencies of the training rows."""

    def __init__(self, objective: Writing, corpus: Corpus) -> None:
        groups = objective.sharing(corpus, range(len(corpus)))
        references = [
            [text for row in rows for text in objective.texts_to_write(corpus.rows[row])] for rows in groups
        ]
        self.items = {rows[0]: item for item, rows in enumerate(groups)}
        self.cider = Cider([[text + _LAST_WORD for text in texts] for texts in references])

    def reward(self, text: str, row: int) -> float:
        return self.cider.score(text + _LAST_WORD, self.items[row]) / 100


def _as_targets(texts: Sequence[Sequence[np.ndarray]], weights: np.ndarray | None = None) -> Targets:
    pieces = np.concatenate([_NO_WORDS, *(text for own in texts for text in own)], dtype=np.int64)
    return Targets(pieces, details=(texts, weights))
