"""Where a model looked for a word."""

from dataclasses import replace

import numpy as np
import torch

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.errors import DataError, RunError
from chiasm.models.mentions import word_rows
from chiasm.models.network import Network
from chiasm.nn.packing import Tokens
from chiasm.tasks.base import Task
from chiasm.tasks.grounding import Grounding


def heat_of(network: Network, task: Task, corpus: Corpus) -> np.ndarray:
    """[N, 5] boxes in fractions, each with a weight, for the span of the one row's text."""
    if "fusion" not in network.body.offers:
        raise RunError("This model's words never see the photo, so there is no heat map to draw.")
    if isinstance(task, Grounding):
        [found] = task.find(network, corpus)
        return np.c_[found.candidates, found.chances]
    return _contributions(network, corpus)


def _contributions(network: Network, corpus: Corpus) -> np.ndarray:
    """How far each visual token moves the word's final state from what a featureless photo would give.

    It is taken from the gradient, so it holds for any way of fusing.
    """
    fusion, example = network.fusion, corpus.rows[0].example
    batch = fusion.batch_of(corpus, [Pair(0, 0, digests=corpus.digests[0][:1])])
    assert example.question.span is not None
    [pieces] = corpus.tokenizer.pieces_of(example.text, [example.question.span])
    if not len(rows := word_rows(batch, 0, 0, pieces, corpus.tokenizer.special.end)):
        raise DataError("That word lies past the end of what the model reads.")
    batch, boxes = replace(batch, read_words=rows), batch.visuals.boxes[batch.visuals.picks]
    with network.inferring():
        words, visuals = fusion.encode(batch)
        mean = visuals.values.mean(0).expand_as(visuals.values)
        without = fusion.fuse(batch, words, Tokens(mean, visuals.lengths)).words
        with torch.enable_grad():
            values = visuals.values.clone().requires_grad_()
            states = fusion.fuse(batch, words, Tokens(values, visuals.lengths)).words
            [gradient] = torch.autograd.grad((states - without).square().sum(), values)
    weights = (gradient * (visuals.values - mean)).sum(1).clamp(min=0)[-len(boxes) :]
    return np.c_[boxes, weights.float().cpu().numpy()]
