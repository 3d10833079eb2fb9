"""Choosing among options, each of which is one input to the fusion layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair, sentences_of
from chiasm.models.base import Model
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS
from chiasm.nn.packing import Tokens, padded, to_device
from chiasm.objectives.base import FusionObjective, Generators, Targets, summary_head

_MOST_TRAINED = 8  # of a row's choices, in one step


class Options(FusionObjective):
    """Its targets are each decision's weight; its `rows` the option taken, and its `details` their number."""

    pairs_per_row = 4

    def new_head(self, model: Model) -> nn.Module:
        return summary_head(model, 1)

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        logits = by_decision(network.heads[self.head](encoded), targets.details)
        losses = F.cross_entropy(logits, to_device(targets.rows, logits.device), reduction="none")
        return (losses * targets.beside(losses)).sum()

    def logits(self, network: Network, corpus: Corpus, decisions: Sequence[Sequence[Pair]]) -> Tensor:
        """[decisions, most options] on the CPU, without gradients."""
        counts = np.array([len(options) for options in decisions])
        pairs = (pair for options in decisions for pair in options)
        return by_decision(network.read(network.heads[self.head], corpus, pairs, int(counts.sum())), counts)


def by_decision(logits: Tensor, counts: np.ndarray) -> Tensor:
    """[options, 1] -> [decisions, most options], with -inf past a decision's last."""
    values, present = padded(Tokens(logits, counts))
    return values[..., 0].masked_fill(~present, -torch.inf)


def decisions_as_targets(
    decisions: Sequence[Sequence[Pair]], taken: Sequence[int], weights: Sequence[float]
) -> tuple[list[Pair], Targets]:
    counts = np.array([len(options) for options in decisions])
    targets = Targets(np.array(weights, np.float32), np.array(taken, np.int64), counts)
    return [pair for options in decisions for pair in options], targets


class Choices(Options):
    """[CLS] context, question [SEP] choice [SEP]. Of many choices, a step takes the right one and a few."""

    name = head = "choice"

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        decisions = []
        for pair, rng in zip(pairs, rngs, strict=True):
            row = corpus.rows[pair.text]
            wrong = [n for n in rng.permutation(len(row.example.question.choices)) if n != row.truth.choice]
            decisions.append(self.options(corpus, pair.text, [row.truth.choice or 0, *wrong][:_MOST_TRAINED]))
        return decisions_as_targets(decisions, [0] * len(pairs), [1.0] * len(pairs))

    def options(self, corpus: Corpus, row: int, numbers: Sequence[int]) -> list[Pair]:
        example, tokenizer = corpus.rows[row].example, corpus.tokenizer
        question, digests = example.question, corpus.digests[row]
        asked, *before = corpus.sentences[row]
        context = before[0] if before else asked[:0]
        # Table fields come before the context in that sentence.
        written: dict[Any, str] = {
            "text": example.text,
            "context": sentences_of(example)[-1],
            **dict(enumerate(question.choices)),
        }
        mentions = []
        for part, (start, end), box in question.mentions if example.pictures else ():
            lead = len(written[part]) - len(question.context) if part == "context" else 0
            [pieces] = tokenizer.pieces_of(written[part], [(lead + start, lead + end)])
            mentions.append((part, pieces, example.pictures[0].in_fractions(question.boxes[box])))
        shared = len(digests) - sum(map(len, question.choice_photos))
        options = []
        for number, choice in zip(
            numbers, tokenizer.encode([question.choices[n] for n in numbers]), strict=True
        ):
            # The latest of a long history matters most, so it is the start that goes.
            room = (self.settings.max_text_tokens or DEFAULT_TEXT_TOKENS) - 3 - len(asked) - len(choice)
            cut = max(len(context) - max(room, 0), 0)
            places = {"context": (0, -cut), "text": (0, len(context) - cut), number: (1, 0)}
            moved = [(*places[part], pieces, box) for part, pieces, box in mentions if part in places]
            own = question.choice_photos[number] if question.choice_photos else ()
            options.append(
                Pair(
                    row,
                    row,
                    sentences=(np.r_[context[cut:], asked], choice),
                    digests=digests[:shared] + tuple(digests[each] for each in own),
                    mentions=tuple((s, pieces[pieces >= -by] + by, box) for s, by, pieces, box in moved),
                )
            )
        return options
